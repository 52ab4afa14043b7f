"""Finds the stretches of a text that are marked as its answer: boxes, `####` lines and `<answer>` tags."""

import re
from typing import NamedTuple

from rlhf.rewards.math.numbers import plain_number
from rlhf.rewards.math.units import SCALE, UNSURE_SCALE, measures

DEEPEST_NESTING = 3  # As in <answer>#### \boxed{...}</answer>.
LONGEST_LINK = 40

_ANSWER_TAGS = re.compile(r"<answer>(.*?)(?:</answer>|\Z)", re.DOTALL)
_HASHES = re.compile(r"####\s*([^#\n]*)")
_BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox) ?\{)|\\.|[{}]")

_HEDGE = r"\b(?:or|and|either|maybe|perhaps|possibly|even|also)\b"
_FILLER = rf"[\s,;|?$*/{{}}-]|\\[()\[\]]|\\q?quad|\\text|{_HEDGE}"
_ONLY_FILLER = re.compile(rf"(?:{_FILLER})*+", re.IGNORECASE)
# A few words in one sentence that link two marks, as in `\boxed{3} cats and \boxed{4} dogs`.
_LINK = re.compile(rf"[^.!\n]*\b(?:or|and)\b(?:{_FILLER}|\b[a-z](?:_\w)? ?=)*+", re.IGNORECASE)

_MARK_IN_A_VALUE = re.compile(
    r"(?P<minus>(?:(?<=[$=(])|(?<== )|(?<=\bis ))-)?"
    r"(?P<opening>\\boxed\{|<answer>)(?P<number>(?:[^{}<]|\{[^{}]{0,20}\}){1,40}+)(?P<closing>\}|</answer>)"
    r"(?:(?P<gap>(?:[$* ~]|\\[) ,;]){0,6}+)(?P<rest>"
    r"\\?%|\\(?:times|cdot) ?10\^(?:\{-?\d+\}|\d)"
    r"|\\text\{ ?(?P<text>[a-zA-Z ]{1,30})\}|(?P<word>[a-zA-Z]{2,20}\b(?!-))))?"
)


class TextSpan(NamedTuple):
    start: int
    end: int
    content: str


def marked_answer(text: str) -> str | None:
    """The inside of the last mark, or None if there is none."""
    answer = None
    for _ in range(DEEPEST_NESTING):
        marks = _outermost_marks(text)
        if not marks:
            break
        text = answer = last_answer(text, marks, are_marks=True)
    return answer


def with_whole_values(text: str) -> str:
    """Moves into a mark the sign, scale or measure of its number, as in `\\boxed{3} million`."""

    def widen(match: re.Match[str]) -> str:
        if not (match["minus"] or match["rest"]) or not plain_number(match["number"]):
            return match[0]
        words = match["text"] or match["word"]
        belongs = not words or measures(words) or re.match(f"{SCALE}|{UNSURE_SCALE}", words)
        gap, rest = match["gap"] or "", match["rest"] or ""
        inside, outside = (f" {words or rest}", gap) if belongs else ("", gap + rest)
        value = f"{match['minus'] or ''}{match['number']}{inside}"
        return match["opening"] + value + match["closing"] + outside if plain_number(value) else match[0]

    return _MARK_IN_A_VALUE.sub(widen, text)


def finished_marks(text: str) -> str:
    """A cut text up to the end of its last mark that the cut left whole, or nothing if there is none."""
    tags = [span for span in _tagged(text) if text.endswith("</answer>", 0, span.end)]
    # Without its line break, #### 7 may be the start of #### 72.
    lines = [span for span in _after_hashes(text) if span.end < len(text) and not _is_a_heading(span.content)]
    marks = _boxes(text) + tags + lines
    if not marks:
        return ""
    text = text[: max(span.end for span in marks)]
    finished, opened, rest = text.rpartition("<answer>")
    return finished + rest if opened and "</answer>" not in rest else text


def _is_a_heading(line: str) -> bool:
    return plain_number(line) is None and re.search(r"(?<![\\\w])[^\W\d_]{3}", line) is not None


def without_answer_tags(text: str) -> str:
    tagged = _tagged(text)
    return last_answer(text, tagged, are_marks=True) if tagged else text


def last_answer(text: str, spans: list[TextSpan], *, are_marks: bool = False) -> str:
    """The last span's content. Different ones side by side are one answer together: a list."""
    first = len(spans) - 1
    while first and _joins(text[spans[first - 1].end : spans[first].start], are_marks):
        first -= 1
    contents = [span.content.strip() for span in spans[first:]]
    distinct = {_identity(content): content for content in contents}
    return ", ".join(distinct.values())


def _identity(content: str) -> object:
    number = plain_number(content)
    return content if number is None else (number.value, number.is_percent)


def _joins(gap: str, are_marks: bool) -> bool:
    if _ONLY_FILLER.fullmatch(gap):
        return True
    return are_marks and len(gap) <= LONGEST_LINK and _LINK.fullmatch(gap) is not None


def _outermost_marks(text: str) -> list[TextSpan]:
    outermost: list[TextSpan] = []
    for span in sorted(_tagged(text) + _boxes(text) + _after_hashes(text)):
        if not outermost or span.start >= outermost[-1].end:
            outermost.append(span)
    return outermost


def _tagged(text: str) -> list[TextSpan]:
    return [TextSpan(*match.span(), match[1]) for match in _ANSWER_TAGS.finditer(text)]


def _after_hashes(text: str) -> list[TextSpan]:
    spans = []
    end_of_text = len(text.rstrip())
    for match in _HASHES.finditer(text):
        # Further up, #### before anything but a number is a Markdown heading.
        is_last_line = match.end() >= end_of_text
        if match[1].strip() and (is_last_line or plain_number(match[1])):
            spans.append(TextSpan(*match.span(), match[1]))
    return spans


def _boxes(text: str) -> list[TextSpan]:
    boxes = []
    opening = None
    depth = 0
    for match in _BOX_OR_BRACE.finditer(text):
        if opening is None:
            if match["box"]:
                opening, depth = match, 1
            continue
        if match["box"] or match[0] == "{":
            depth += 1
        elif match[0] == "}":
            depth -= 1
        if depth == 0:
            boxes.append(TextSpan(opening.start(), match.end(), text[opening.end() : match.start()]))
            opening = None
    return boxes
