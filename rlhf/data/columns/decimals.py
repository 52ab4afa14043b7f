"""Answers such as `0,125` and `1 250`, rewritten as rewards read numbers. The whole column decides what a comma is."""

import logging
import re
from typing import Literal

from rlhf.data.table import Table

logger = logging.getLogger(__name__)

_GROUPING = " \u00a0\u202f\u2009'\u2019"  # Spaces and apostrophes between thousands.
_FORMULA_SIGNS = r"\\^()\[\]{}"
_FORMULA = re.compile(f"[{_FORMULA_SIGNS}]")
_ONE_NUMBER = re.compile(
    rf"(?P<before>[^\d{_FORMULA_SIGNS}]*+)"
    rf"(?P<number>\d++(?:[.,{_GROUPING}]\d++)*+)"
    rf"(?P<after>(?:[eE][-+]?\d+)?[^\d{_FORMULA_SIGNS}]*)"
)
_WITH_POINT = re.compile(rf"(?:\d+|[1-9]\d{{0,2}}(?:[,{_GROUPING}]\d{{3}})+)(?:\.\d+)?")
_WITH_COMMA = re.compile(rf"(?:\d+|[1-9]\d{{0,2}}(?:[.{_GROUPING}]\d{{3}})+)(?:,\d+)?")
_PAIR = re.compile(r"[1-9]\d*,[1-9]\d*")  # As likely two numbers as one.
_PAIR_IN_MATHS = re.compile(rf"[\s$]*(?:\w\s*=\s*)?-?{_PAIR.pattern}[\s$.]*")  # Such as the roots `x = -2,1`.
_WITHOUT_GROUPING = str.maketrans("", "", _GROUPING)
_LONGEST_ANSWER_WORDS = 4  # A longer one is a reply that happens to hold a number.

_Kind = Literal["point", "comma", "either", "grouped", "comma list", "space list", "formula"]


class AnswerNumbers:
    """Show it every answer with `add`, then call `decide`, and it can `rewrite` them."""

    def __init__(self, table: Table, decimal_mark: str) -> None:
        self._table = table
        self._setting = decimal_mark
        self._in_semicolon_table = table.kind == "semicolons"  # As saved where the comma is the decimal mark.
        self._first: dict[_Kind, str] = {}
        self._first_short: dict[_Kind, str] = {}
        self._has_clear_decimal = self._in_semicolon_table
        self._may_all_be_pairs = not self._in_semicolon_table
        self._reads_commas = self._reads_points_as_grouping = decimal_mark == "comma"
        self._drops_spaces = decimal_mark != "none"

    def add(self, answer: object) -> None:
        if isinstance(answer, list):
            for accepted in answer:
                self.add(accepted)
        elif isinstance(answer, str) and not answer.isdigit():
            kind = self._kind(answer)
            if kind:
                self._first.setdefault(kind, answer)
            if not kind or len(answer.split()) > _LONGEST_ANSWER_WORDS:
                return
            self._first_short.setdefault(kind, answer)
            if kind == "comma":
                self._has_clear_decimal |= not _PAIR.fullmatch(answer)
                self._may_all_be_pairs &= _PAIR_IN_MATHS.fullmatch(answer) is not None

    def decide(self, where: str) -> None:
        if self._setting != "auto":
            return
        first = self._first
        self._drops_spaces = "space list" not in first
        # Among formulas or lists, `1,2` is two numbers.
        commas_may_be_lists = "comma list" in first or ("formula" in first and not self._in_semicolon_table)
        if "comma" in first and self._has_clear_decimal and not commas_may_be_lists:
            self._reads_points_as_grouping = "point" not in first
            self._reads_commas = "point" not in first or self._in_semicolon_table

        doubtful = self._doubtful(commas_may_be_lists)
        rewritten = first.get("comma") if self._reads_commas else first.get("grouped")
        if doubtful:
            self._table.doubt(
                f"{where} has {doubtful!r:.40}, and does not show whether its decimal mark is the comma or the point. "
                "Set data.decimal_mark=comma or point, or none if such an answer is several numbers."
            )
        elif rewritten and (read := self.rewrite(rewritten)) != rewritten:
            note = f"numbers such as {rewritten!r:.40} are read as {read!r:.40}"
            logger.info("%s: %s. data.decimal_mark=none keeps them as written.", where, note)

    def rewrite(self, answer: object) -> object:
        if isinstance(answer, list):
            return [self.rewrite(accepted) for accepted in answer]
        match = _ONE_NUMBER.fullmatch(answer) if isinstance(answer, str) else None
        if not match:
            return answer
        number = match["number"]
        fits_point, fits_comma = _WITH_POINT.fullmatch(number), _WITH_COMMA.fullmatch(number)
        if self._table.kind == "workbook" and "," not in number and fits_point:  # Its numbers always have a point.
            fits_comma = None
        if fits_comma and self._reads_commas and (self._reads_points_as_grouping or not fits_point):
            number = number.replace(".", "").replace(",", ".")
        elif not fits_point:
            return answer
        if self._drops_spaces:
            number = number.translate(_WITHOUT_GROUPING)
        return match["before"] + number + match["after"]

    def _doubtful(self, commas_may_be_lists: bool) -> str | None:
        """An answer that could still mean two things."""
        short = self._first_short
        if self._reads_points_as_grouping and not self._may_all_be_pairs:
            return None
        if not self._in_semicolon_table:  # There `1,250` is a thousand and more, as in English.
            return None if commas_may_be_lists else short.get("comma")
        if "comma" in short:
            return short.get("either") if self._reads_commas else short["comma"]
        return None if "point" in self._first else short.get("either")

    def _kind(self, answer: str) -> _Kind | None:
        match = _ONE_NUMBER.fullmatch(answer)
        if not match:
            return "formula" if _FORMULA.search(answer) else None
        number = match["number"]
        fits_point, fits_comma = _WITH_POINT.fullmatch(number), _WITH_COMMA.fullmatch(number)
        if fits_point and fits_comma:
            if "," in number or ("." in number and self._in_semicolon_table):
                return "either"
            return "grouped" if number.translate(_WITHOUT_GROUPING) != number else None
        if fits_point or fits_comma:
            return "point" if fits_point else "comma"
        if "," in number:
            return "comma list"
        return "space list" if " " in number else None
