"""Reads and compares plain numbers, as people and models write them. Everything here takes linear time."""

import math
import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

from rlhf.rewards.math.units import LATEX_TEXT, SCALE, SCALES, split_unit

# A decimal with this many places is taken as rounded, so 0.333333 is right for 1/3. math-verify uses the same.
ROUNDED_PLACES = 6

_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212\u2796\ufe58\ufe63"
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_SPELLINGS = _FULL_WIDTH | str.maketrans(dict.fromkeys(_DASHES, "-") | {"\u2044": "/", "\u2215": "/", "\u2019": "'"})

_RAISED_DIGIT = "[\u00b2\u00b3\u00b9\u2070\u2074-\u207b]"
_RAISED = re.compile(f"{_RAISED_DIGIT}+")
_LOWERED = re.compile("[\u2080-\u2089]+")
_FRACTION = re.compile(f"[\u00bc-\u00be\u2150-\u215e]|(?<!{_RAISED_DIGIT}){_RAISED.pattern}\u2044{_LOWERED.pattern}")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060-\u2064\ufeff]")

_INTEGER = r"[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+"
_UNSIGNED = rf"(?:{_INTEGER})(?:\.\d+)?(?:[eE][-+]?\d{{1,3}}(?!\d))?|(?<![\w.])\.\d+"
NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])-)?(?:(?P<whole>\d{1,9}) (?=\d{1,9}/\d))?"
    rf"(?P<top>{_UNSIGNED})(?: ?/ ?(?P<bottom>\d+))?(?P<scales>(?:[ -]?{SCALE}){{0,3}})(?P<percent> ?%)?",
    re.ASCII,
)
_TIMES = r"(?:\\times|\\cdot|[x*\u00d7\u00b7\u22c5])"
_POWER_OF_TEN = r"10 ?(?:\^|\*\*) ?(?:[{(] ?([-+]?) ?(\d{1,3}) ?[})]|([-+]?)(\d{1,3})(?!\.?\d))(?! ?\^)"

_SPACED_THOUSANDS = re.compile(r"(?<![\d.,/^_])[1-9]\d{0,2}(?: \d{3})+(?![\d/])")
_DOTTED_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:\.\d{3})+(?=,\d)")
_DECIMAL_COMMA = re.compile(r"(?<![\d.,(\[])(\d++)(?:,|\{,\})(\d++)(?![.,]\d)")
_APPROXIMATION = re.compile(
    r"(?P<exact>(?<!\d)\d++/\d++|\\[cdt]?frac\{\d++\}\{\d++\})\s*+(?:\\approx|\u2248)\s*+(?P<rounded>\d++\.\d++)"
)
_SCALE_LETTER = re.compile(
    r"(?P<number>(?P<currency>[$\u20ac\u00a3])?(?<![\w.,^_])\d[\d.,]{0,20}+)(?P<gap> |\\[ ,;]|~)?"
    r"(?P<text>\\(?:text|mathrm)\{(?P<inner_gap>[ ~])?)?(?P<letter>[kKMB])(?(text)\})(?![\w\\/^(-])"
)
# Each letter's scale, and the words which show that it is a unit.
_SCALE_LETTERS = {
    "k": ("thousand", "kilo"),
    "K": ("thousand", "kelvin|temperature"),
    "M": ("million", r"\bmol(?:ar|es?\b|\b)|concentration"),
    "B": ("billion", "byte"),
}

_TIDYING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"<\|\w+\|>", " "),  # The digits of a control token such as <|reserved_7|> are no answer.
        (r"(?<![\w)])\*\*(\S[^*\n]{0,40})\*\*", r"\1"),  # Markdown's bold.
        (r"^\s*(?:\\approx|\u2248)", ""),
        (r"~|\\[;:]|(?<=\d)\\,(?=\d++/)", " "),
        (r"(?<=\d)\.(?=/)", ""),  # Python's 1./3.
        (r"\\[cdt]?frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"\\[cdt]?frac ?(\d)\{", r"\\frac{\1}{"),
        (r"\\[cdt]?frac\{(-?)(\d+)\}\{(\d+)\}", r" \1\2/\3"),
        (r"(?<![\w)])- (?=\d+/)", "-"),
        (r"(?<=\d)\\(?:text|mathrm)\{[eE]\}(?:\{([-+]?\d+)\}|([-+]?\d+))", r"e\1\2"),
        (LATEX_TEXT.pattern, r" \1"),
        (r"(?<=\d)(?: ?\{, ?\}|,\\! ?|\\,(?=\d{3}))", ","),
        (r"\\?[$\u20ac\u00a2\u00a3\u00a5]|\\[()\[\]]", ""),  # Currency signs, and the ends of a formula.
        (r"\^\{?\\circ\}?|\u00b0", ""),  # Degrees.
        (r"\\(?=[% ])|\\[,!]", ""),  # LaTeX's escapes and spacing.
        (r"(?<=\d) *+([a-z]{2,}+)\^(?:2|\{2\})(?!\d)", r" square \1"),
        (r"(?<=\d) *+([a-z]{2,}+)\^(?:3|\{3\})(?!\d)", r" cubic \1"),
        (r"(?<=[a-z])\^(?:\{-?[1-4]\}|-?[1-4](?!\d))", ""),  # The 2 of cm^2 is no answer.
        (r"[^\S\n]+", " "),
        (r"(?<=\d) ?(?:percent|per cent|pct)\b", "%"),
        (r"(=|\bis|\\approx|\u2248) ?(?:- |minus )(?=\.?\d)", r"\1 -"),
        (r"\b[Nn]egative (?=\.?\d)", "-"),
        (r"(?<![\d./])(\d++) and a half\b", r"\1 1/2"),
        (r"(?<![\d./])(\d++) and (?=\d++/\d)", r"\1 "),
        (rf"(?<![\d./^_])(\d++(?:\.\d++)?|\.\d++) ?{_TIMES} ?{_POWER_OF_TEN}", r"\1e\2\3\4\5"),
        (rf"(?<![\w./^_]){_POWER_OF_TEN}", r"1e\1\2\3\4"),
    ]
]


class Number(NamedTuple):
    value: Fraction
    is_percent: bool
    places: int
    """How many digits follow its decimal point."""

    @property
    def is_rounded(self) -> bool:
        return self.places >= ROUNDED_PLACES

    def matches(self, other: "Number") -> bool:
        """50% is right for 50 and for 0.5, since data sets write it both ways."""
        is_rounded = (self.is_rounded or other.is_rounded) and self.places != other.places
        if _are_equal(self.value, other.value, is_rounded):
            return True
        if self.is_percent == other.is_percent:
            return False
        percent, plain = (self, other) if self.is_percent else (other, self)
        return _are_equal(percent.value / 100, plain.value, is_rounded)


def _are_equal(first: Fraction, second: Fraction, is_rounded: bool) -> bool:
    if not is_rounded:
        return first == second
    half_a_place = Fraction(1, 2 * 10**ROUNDED_PLACES)
    # Without the second bound, all very small numbers would be equal.
    return abs(first - second) <= min(half_a_place, abs(first) / 10_000)


def plain_number(text: str) -> Number | None:
    """The value of a text that is one number, perhaps with a currency sign or a unit."""
    value, _ = split_unit(text)
    match = NUMBER.fullmatch(tidy(value).strip().strip("*").removesuffix(".").strip())
    if not match:
        return None
    try:
        size = int(match["whole"] or 0) + Fraction(match["top"].replace(",", "")) / int(match["bottom"] or 1)
    except (ValueError, ZeroDivisionError):  # Python refuses thousands of digits.
        return None
    size *= scale_of(match["scales"])
    decimals = re.search(r"\.(\d+)", match["top"])
    return Number(-size if match["minus"] else size, bool(match["percent"]), len(decimals[1]) if decimals else 0)


def scale_of(words: str) -> int | Fraction:
    """What words such as "hundred thousand" multiply a number by."""
    names = re.findall(SCALE, words.lower())
    return math.prod(SCALES.get(name) or SCALES[name.removesuffix("s")] for name in names)


def with_scale_words(text: str, context: str) -> str:
    """3M becomes 3 million, unless the `context` has an M of its own or speaks of molarity. 300 K is a temperature."""
    scales = {
        letter: scale
        for letter, (scale, as_unit) in _SCALE_LETTERS.items()
        if not re.search(rf"(?<![a-zA-Z]){letter}(?![a-zA-Z])|(?i:{as_unit})", context)
    }

    def spell_out(match: re.Match[str]) -> str:
        letter = match["letter"]
        is_apart = match["gap"] or match["inner_gap"]
        is_money = match["currency"] and not text.startswith("$", match.end())  # Or else it is a formula.
        is_millions = letter == "M" and not match["number"].startswith("0")  # 0.5 M is a concentration.
        is_a_scale = is_money or is_millions or (letter != "B" and not is_apart)
        return f"{match['number']} {scales[letter]}" if is_a_scale and letter in scales else match[0]

    return _SCALE_LETTER.sub(spell_out, text)


def tidy(text: str) -> str:
    """Removes what only dresses a number up, such as LaTeX, currency signs and the spaces in 1 000 000."""
    for pattern, replacement in _TIDYING:
        text = pattern.sub(replacement, text)
    return _SPACED_THOUSANDS.sub(lambda match: match[0].replace(" ", ""), text)


def without_approximations(text: str) -> str:
    """Shortens `1/3 \\approx 0.33` to `1/3`, but only where the decimal really is that fraction, rounded."""

    def shorten(match: re.Match[str]) -> str:
        exact, rounded = plain_number(match["exact"]), plain_number(match["rounded"])
        places = len(match["rounded"].partition(".")[2])
        is_close = exact and rounded and abs(exact.value - rounded.value) < Fraction(1, 10**places)
        return match["exact"] if is_close else match[0]

    return _APPROXIMATION.sub(shorten, text)


def with_decimal_points(text: str) -> str:
    """Rewrites each comma between digits that cannot separate thousands: 2,74 and 0,125 and 1.234,5."""

    def rewrite(match: re.Match[str]) -> str:
        whole, decimals = match.groups()
        may_be_thousands = len(decimals) == 3 and len(whole) <= 3 and not whole.startswith("0")
        return match[0] if may_be_thousands else f"{whole}.{decimals}"

    text = _DOTTED_THOUSANDS.sub(lambda match: match[0].replace(".", ""), text)
    return _DECIMAL_COMMA.sub(rewrite, text)


def plain_characters(text: str) -> str:
    """Any dash becomes a minus, raised and lowered digits become LaTeX, and a quarter's one character becomes 1/4."""
    text = _INVISIBLE.sub("", text)
    text = _FRACTION.sub(lambda match: " " + _spelled_out(match), text)
    text = _RAISED.sub(lambda match: "^{" + _spelled_out(match) + "}", text)
    text = _LOWERED.sub(lambda match: "_{" + _spelled_out(match) + "}", text)
    return text.translate(_SPELLINGS)


def _spelled_out(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", match[0])
