"""The lines of a text file, with any line ends, and unpacked if its name ends in `.gz`."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from rlhf.data.table import MAX_ROW_CHARS, TOO_LARGE, OnDoubt, refuse
from rlhf.errors import UserError


class EncodingError(UserError):
    pass


class TextFile:
    def __init__(self, path: Path, encoding: str | None = None, doubt: OnDoubt = refuse) -> None:
        """Without `encoding`, the file must be UTF-8, UTF-16 or UTF-32."""
        self.path = path
        self.doubt = doubt
        self._encoding = _codec_name(encoding) if encoding else None

    def lines(self) -> Iterator[str]:
        for number, line in self.pieces():
            if len(line) > MAX_ROW_CHARS + 1:
                raise UserError(f"{self.path}, line {number}: {TOO_LARGE}")
            yield line

    def pieces(self) -> Iterator[tuple[int, str]]:
        """Numbered lines that end in `\\n`. A line over the row limit comes in several pieces."""
        number = 1
        is_packed = self.path.suffix.lower() == ".gz"
        try:
            with gzip.open(self.path) if is_packed else self.path.open("rb") as stream:
                encoding = self._encoding or json.detect_encoding(stream.peek(4)[:4])
                # A strict decoder fails a block ahead of the line that is read, and could not name the line.
                text = io.TextIOWrapper(stream, encoding, "surrogateescape")
                while piece := text.readline(MAX_ROW_CHARS + 2):
                    piece.encode()  # Raises if a byte was left undecoded.
                    yield number, piece.removeprefix("\ufeff")  # Files joined with `cat` keep their byte order marks.
                    number += piece.endswith("\n")
        except UnicodeError:
            raise EncodingError(
                f"{self.path}, line {number}: this is not {self._encoding or 'Unicode'} text. Name its encoding with "
                "data.encoding, such as cp1252 (Western Europe), cp1250 or shift_jis, or save it as UTF-8. "
                "If it is a workbook or an archive, export its rows as CSV or JSONL."
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise UserError(
                f"{self.path}, line {number}: the gzip data is cut short or damaged. Copy the file again, "
                "or take .gz off its name if it is already unpacked."
            ) from None


def _codec_name(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise UserError(f"data.encoding: {encoding!r} is no encoding. Use a name such as utf-8 or cp1250.") from None
    return codecs.lookup(encoding).name
