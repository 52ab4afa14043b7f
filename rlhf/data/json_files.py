"""JSON and JSONL. One reader takes both, since files are often named for the other."""

import io
import json
import re
from collections.abc import Iterator

from rlhf.data.table import MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE
from rlhf.data.text_files import TextFile
from rlhf.errors import UserError

MAX_OBJECT_CHARS = 200_000_000
"""For a file that is one object with all the rows inside, which has to be read at once."""

_SPACE = re.compile(r"[\s\ufeff]*")
_A_LIST_A_LINE = re.compile(r"\[.*\][ \t]*\n\s*\[")
_decode = json.JSONDecoder().raw_decode


def read_json(file: TextFile) -> Iterator[tuple[int, object]]:
    """The items of an array, or values that follow each other, each with its line."""
    scanner = _Scanner(file)
    first_character = scanner.peek()
    in_array = first_character == "[" and not _A_LIST_A_LINE.match(scanner.text, scanner.position)
    if in_array:
        scanner.take("[")
    elif first_character == "{":
        scanner.widen_for_object()
    while scanner.peek() not in ("", "]"):
        yield scanner.line, scanner.value()
        scanner.take(",")
    if in_array and not scanner.take("]"):
        raise scanner.error("the file ends before its closing `]`. Was it cut short?")
    if scanner.peek():
        raise scanner.error("there is a stray `]`, or more text after the array's end. Remove it.")


class _Scanner:
    """A window on the file that always holds the next row whole, so that a large array is never in memory."""

    def __init__(self, file: TextFile) -> None:
        self._path = file.path
        self._pieces = file.pieces()
        self._has_more = True
        self.text = ""
        self.position = 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            if space := _SPACE.match(self.text, self.position):
                self._move_to(space.end())
            if not self._has_more or len(self.text) - self.position > MAX_ROW_CHARS:
                return self.text[self.position : self.position + 1]
            self._refill(2 * MAX_ROW_CHARS)

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.position += found
        return found

    def widen_for_object(self) -> None:
        """Reads on if the next value is longer than a row, since it may hold all the rows."""
        if not self._has_more or not self._runs_past_a_row():
            return
        self._refill(MAX_OBJECT_CHARS)
        if self._has_more:
            raise self.error(
                f"an object is over the limit of {MAX_OBJECT_CHARS:,} characters. Save the rows as JSONL, one a line."
            )

    def value(self) -> object:
        try:
            value, end = _decode(self.text, self.position)
        except json.JSONDecodeError as error:
            raise self.error(self._explain(error)) from None
        except RecursionError:
            raise self.error(TOO_DEEP) from None
        except ValueError:
            raise self.error("a number has too many digits. Put it in quotes.") from None
        self._move_to(end)
        return value

    def error(self, problem: str) -> UserError:
        return UserError(f"{self._path}, line {self.line}: {problem}")

    def _runs_past_a_row(self) -> bool:
        try:
            _decode(self.text, self.position)
        except json.JSONDecodeError as error:
            return self._reached(error) >= MAX_ROW_CHARS
        except (RecursionError, ValueError):  # `value` explains these.
            pass
        return False

    def _reached(self, error: json.JSONDecodeError) -> int:
        """How many characters of the value were read before the error."""
        end = len(self.text) if error.msg.startswith("Unterminated") else error.pos
        return end - self.position

    def _explain(self, error: json.JSONDecodeError) -> str:
        if self._has_more and self._reached(error) >= MAX_ROW_CHARS:
            return TOO_LARGE
        following = self.text[error.pos : error.pos + 100]
        if error.msg.startswith("Unterminated") or not following.strip():
            return "the file ends in the middle of this row. Was it cut short?"
        line = self.line + self.text.count("\n", self.position, error.pos)
        cause = f"{error.msg.removesuffix(' at')} on line {line}, at {following[:30]!r}"
        return f"not valid JSON ({cause}). JSON has double quotes, \\n for a line break and no comments."

    def _move_to(self, end: int) -> None:
        self.line += self.text.count("\n", self.position, end)
        self.position = end

    def _refill(self, wanted: int) -> None:
        window = io.StringIO()
        size = window.write(self.text[self.position :])
        for _, piece in self._pieces:
            size += window.write(piece)
            if size > wanted:
                break
        else:
            self._has_more = False
        self.text = window.getvalue()
        self.position = 0
