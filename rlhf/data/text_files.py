"""The lines of a text file, with any line ends, and unpacked if its name ends in `.gz`."""

import codecs
import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from rlhf.data.table import MAX_ROW_CHARS, TOO_LARGE
from rlhf.errors import UserError

logger = logging.getLogger(__name__)

_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15", b"%PDF-", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"): (
        "is not text, but a workbook, an archive or the like. Export it as CSV or JSONL."
    ),
    (b"\x1f\x8b",): "is compressed with gzip. Add .gz to its name, or unpack it.",
    (b"version https://git-lfs",): "is a Git LFS pointer, not the data. Run `git lfs pull`.",
}
_NAME_THE_ENCODING = "Name its encoding with data.encoding, such as cp1250 or shift_jis, or save it as UTF-8."
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # As the error handler `surrogateescape` leaves it.
# Valid UTF-8 beside such bytes means mixed encodings, and a long run of them means another script.
_NOT_WESTERN = re.compile("[^\x00-\x7f\udc80-\udcff]|[\udcc0-\udcff]{4}|[\udc80-\udcff]{6}")


class TextFile:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        """Without `encoding`, the file is Unicode, or else taken for Windows-1252 with a warning."""
        self.path = path
        self._encoding = _codec_name(encoding) if encoding else None
        self._seen_non_ascii = False
        self._is_guessed = False

    def lines(self) -> Iterator[str]:
        for number, line in self.pieces():
            if len(line) > MAX_ROW_CHARS + 1:
                raise UserError(f"{self.path}, line {number}: {TOO_LARGE}")
            yield line.removeprefix("\ufeff")  # Files joined with `cat` keep their byte order marks.

    def pieces(self) -> Iterator[tuple[int, str]]:
        """Numbered lines that end in `\\n`. A line over the row limit comes in several pieces."""
        number = 1
        is_packed = self.path.suffix.lower() == ".gz"
        try:
            with gzip.open(self.path) if is_packed else self.path.open("rb") as stream:
                start = stream.peek(1024)[:1024]
                encoding = self._encoding or json.detect_encoding(start)  # UTF-8, UTF-16 or UTF-32.
                self._require_text(start, encoding)
                text = io.TextIOWrapper(stream, encoding, "surrogateescape")
                while piece := text.readline(MAX_ROW_CHARS + 2):
                    yield number, piece if piece.isascii() else self._checked(piece, number, encoding)
                    number += piece.endswith("\n")
        except UnicodeError:
            problem = f"the text is damaged, or its encoding is mixed or not {self._encoding or 'UTF-8'}"
            raise UserError(f"{self.path}, line {number}: {problem}. {_NAME_THE_ENCODING}") from None
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise UserError(
                f"{self.path}, line {number}: the gzip data is cut short or damaged. Copy the file again, "
                "or take .gz off its name if it is already unpacked."
            ) from None

    def _require_text(self, start: bytes, encoding: str) -> None:
        for signatures, problem in _NOT_TEXT.items():
            if start.startswith(signatures):
                raise UserError(f"{self.path} {problem}")
        if start.count(0) > len(start) / 8 and not encoding.startswith(("utf-16", "utf-32")):
            raise UserError(f"{self.path} has many zero bytes, so it is not {encoding} text. {_NAME_THE_ENCODING}")

    def _checked(self, piece: str, number: int, encoding: str) -> str:
        """A piece that is not all ASCII. The file's first one shows whether the encoding fits."""
        is_first = not self._seen_non_ascii
        self._seen_non_ascii = True
        if is_first and not encoding.startswith("utf") and _is_utf8(piece.encode(encoding, "surrogateescape")):
            logger.warning("%s looks like UTF-8, but data.encoding has it read as %s.", self.path, encoding)
        if is_first and not self._encoding and encoding.startswith("utf-8"):
            self._is_guessed = _UNDECODED_BYTE.search(piece) is not None
        if not self._is_guessed:
            piece.encode()  # Raises if a byte was left undecoded.
            return piece
        if _NOT_WESTERN.search(piece):
            raise UnicodeError
        piece = piece.encode("ascii", "surrogateescape").decode("cp1252")
        if is_first:
            word = next((word for word in piece.split() if not word.isascii()), piece)
            logger.warning(
                "%s is not UTF-8, so it is read as Windows-1252, and line %d has %.40r. If that is right, set "
                "data.encoding=cp1252. If not, name the file's own encoding there, such as cp1250.",
                self.path,
                number,
                word,
            )
        return piece


def _codec_name(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise UserError(f"data.encoding: {encoding!r} is no encoding. Use a name such as utf-8 or cp1250.") from None
    return codecs.lookup(encoding).name


def _is_utf8(data: bytes) -> bool:
    return not data.isascii() and not _UNDECODED_BYTE.search(data.decode("utf-8", "surrogateescape"))
