"""Finds the final answer in a text: in a box, a `####` line or `<answer>` tags, or else in its prose.

Everything here takes linear time.
"""

import re
from typing import NamedTuple

from rlhf.rewards.math.notations import are_words, notation_verdict
from rlhf.rewards.math.numbers import NUMBER, plain_number, tidy, with_decimal_points
from rlhf.rewards.math.units import LATEX_TEXT, REMARK, SCALE, UNSURE_SCALE, measures, units_differ, without_remark

LONGEST_BARE_FORMULA = 200
MOST_FORMULAS_IN_A_REMARK = 4
DEEPEST_NESTING = 3  # As in <answer>#### \boxed{...}</answer>.
LONGEST_LINK = 40

_PROSE = re.compile(r"(?<![\\\w])[^\W\d_]{2,}+(?: [^\W\d_]{2}|:)")
_FORMULA = re.compile(r"(?<!\\)\$\$?((?:\\\$|[^$])++)\$(?!\d)|\\[(\[]((?:[^\\]|\\[^()\[\]])++)\\[)\]]")
_OPERATOR_BEFORE = re.compile(
    r"(?:[\d)] ?(?:\*\*|[-+*/^\u00d7\u00f7]|\\times|\\cdot) ?|\\sqrt ?|[\u221a-\u221c]|[\^_]|\}(?=\{)"
    r"|(?:\\pm|\u00b1|\+/-?|!=|\\neq?|\\[lg]eq?|[\u2260\u2264\u2265]|[<>]=|\b[a-z] [<>]|\bnot) ?"
    r"|\b(?:more|less|fewer|greater) than |\b(?:sqrt|log|ln|sin|cos|tan|exp) ?\(?)\{?$"
)
_OPERATOR_AFTER = re.compile(
    r" ?(?:\\pi|\\sqrt|[\u03c0\u221a])|\^|[abeiknxyzKMB]\b|\.\d*\\overline|! [a-z]"
    rf"| (?:pi|squared|cubed|factorial|or (?:more|less|fewer))\b| ?{UNSURE_SCALE}"
)
# A time, a ratio and a numeral with its base are one value each.
_VALUE = re.compile(
    r"(?<![\d.:])\d++(?::\d++| : \d++)++(?: ?[aApP]\.?[mM]\b)?|(?<!\d)\d++_(?:\{\d++\}|\d++)|" + NUMBER.pattern,
    re.ASCII,
)
_NEXT_WORDS = re.compile(r" ?(?:(?:square|cubic) )?[a-zA-Z][a-zA-Z.]*")
_EITHER = re.compile(r"\b(?:yes|no|true|false)\b\**(?:[,.!]|\s*\Z)", re.IGNORECASE)
_YES_OR_NO = re.compile(r"[\s*]*(yes|no|true|false)\**[,.!]", re.IGNORECASE)
_ARITHMETIC = re.compile(r"(?:[-+*/^\u00d7\u00f7\d\s.,(){}]|\\(?:times|cdot|div|left|right))*+")
_BRACKETS_AROUND = re.compile(r"\s*(?:\\left)?\((.*?)(?:\\right)?\)\s*", re.DOTALL)

_STATEMENT = re.compile(r"\banswer(?: is\b|\**:)[\s:*]*", re.IGNORECASE)
_END_OF_STATEMENT = re.compile(r"(?<!\bM[rs])(?<!\bMrs)(?<!\bDr)[.!](?=\s)|\n|\b(?:because|since|after|which|given)\b")
SECOND_THOUGHTS = re.compile(
    r"\b(?:wait|actually|however|but|instead|or|maybe|perhaps|correction|mistake|wrong|incorrect)\b|\bno[,.!]",
    re.IGNORECASE,
)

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

_FACTOR_AFTER_A_BOX = re.compile(
    r"\\boxed\{((?:[^{}]|\{[^{}]{0,20}\}){1,40}+)\}(?: |\\,)?(\\pi\b|\u03c0|\\sqrt\{[^{}]{1,20}\})"
)


class TextSpan(NamedTuple):
    start: int
    end: int
    content: str


def final_answer(reply: str, reference: str) -> str | None:
    """What a reply commits to. The reference says only what kind of thing to look for: a number, words or a formula."""
    numeric = plain_number(reference) is not None
    if numeric:
        reply = with_decimal_points(reply)

    marked = marked_answer(reply)
    if are_words(reference):
        return _answer_in_words(reply if marked is None else marked)
    if marked is not None:
        value = without_remark(marked)
        if not is_sentence(value) or marked == reference:
            return later_final_number(reply, marked) or value
        return answer_in_prose(marked, numeric) or (None if numeric else marked)

    if not numeric:
        for text in (reply.strip(), _firm_statement(reply).strip(" *")):
            value = without_remark(text)
            if text and len(text) <= LONGEST_BARE_FORMULA and not is_sentence(value):
                return value
    return answer_in_prose(reply, numeric)


def quick_verdict(answer: str, reference: str) -> bool | None:
    """Whether they are the same, or None where that takes algebra."""
    if answer == reference:
        return True
    if not answer:
        return False
    verdict = notation_verdict(answer, reference)
    if verdict is not None:
        return verdict
    if units_differ(answer, reference):
        return False

    given, expected = plain_number(answer), plain_number(reference)
    if expected is None:
        return None
    if given:
        return given.matches(expected)
    if NUMBER.fullmatch(answer):  # Such as 1/0.
        return False
    tidied = tidy(answer)
    is_list = re.search(r"\d%?(?:, |[;\n]| \d++(?!/))|\b(?:or|and)\b", tidied)
    return False if is_list and "\\" not in tidied else None


def later_final_number(reply: str, marked: str) -> str | None:
    """The 9 of `\\boxed{4} ... The final answer is 9.`, where the box held only a step on the way."""
    _, found, rest = reply.rpartition("final answer is")
    if not found or not plain_number(marked) or marked_answer(rest) is not None:
        return None
    statement = _last_statement(found + rest)
    return statement if plain_number(statement) else None


def is_sentence(text: str) -> bool:
    return _PROSE.search(LATEX_TEXT.sub("", text)) is not None


def _answer_in_words(text: str) -> str:
    """What "the answer is" introduces, an opening yes or no, or else all of the text."""
    text = _firm_statement(text) or text
    opening = _YES_OR_NO.match(text)
    if opening and not SECOND_THOUGHTS.search(text, opening.end()) and not _EITHER.search(text, opening.end()):
        return opening[1]
    return text.strip()


def _firm_statement(text: str) -> str:
    """The last statement of an answer, if no word of doubt follows it."""
    statement = _last_statement(text)
    return "" if not statement or SECOND_THOUGHTS.search(text.rpartition(statement)[2]) else statement


def answer_in_prose(text: str, numeric: bool) -> str | None:
    """What "the answer is" introduces, or else the last number or formula."""
    statement = _last_statement(text)
    if re.search(r"\d", statement) or (not numeric and _FORMULA.search(statement)):
        text = without_remark(statement)
    if numeric:
        return _last_value(text)
    return _last_formula(text) or _last_number(text)


def _last_statement(text: str) -> str:
    """The rest of the last sentence that says "the answer is", unless the text goes on to doubt it."""
    statements = list(_STATEMENT.finditer(text))
    if not statements:
        return ""
    rest = text[statements[-1].end() :]
    end = _END_OF_STATEMENT.search(rest)
    if end is None:
        return rest
    statement, afterwards = rest[: end.start()], rest[end.end() :]
    # A heading such as "Answer: She buys 3 bags" may only begin the working.
    works_on = "=" in afterwards and not plain_number(statement.rstrip(" ,"))
    continues_a_list = end[0] == "\n" and re.match(r"[\s*-]*\d+[\s*]*(?:\n|\Z)", afterwards)
    doubt = SECOND_THOUGHTS.search(afterwards)
    offers_another = doubt and re.search(r"[\d$\\]", afterwards[doubt.end() :])
    return "" if works_on or continues_a_list or offers_another else statement


def _formulas(text: str) -> list[TextSpan]:
    return [TextSpan(*match.span(), match[1] or match[2]) for match in _FORMULA.finditer(text)]


def _last_formula(text: str) -> str | None:
    formulas = _formulas(text)
    for formula in formulas[-MOST_FORMULAS_IN_A_REMARK - 1 :]:
        rest = text[formula.start :]
        if REMARK.match(text[formula.end :].lstrip(" ,(")) and without_remark(rest) != rest:
            return last_answer(text, formulas[: formulas.index(formula) + 1])
    if not formulas or NUMBER.search(text, formulas[-1].end):
        return None
    return without_remark(last_answer(text, formulas))


def _last_value(text: str) -> str | None:
    """The last number, or the formula that it is only a part of, such as `$2\\pi$`."""
    formulas = [formula for formula in _formulas(text) if re.search(r"\d", formula.content)]
    if not formulas or NUMBER.search(text, formulas[-1].end) or is_sentence(formulas[-1].content):
        return _last_number(text)
    result = re.split(r"=|\\approx", formulas[-1].content)[-1].strip(" \n.,")
    in_brackets = _BRACKETS_AROUND.fullmatch(result)
    if in_brackets:
        result = in_brackets[1]
    # Arithmetic that is left undone is no answer, or repeating the question would earn the reward.
    if plain_number(result) or _ARITHMETIC.fullmatch(tidy(result)) or not re.search(r"\d", result):
        return _last_number(text)
    return result


def _last_number(text: str) -> str | None:
    text = tidy(text)
    numbers = [TextSpan(*match.span(), match[0]) for match in _VALUE.finditer(text)]
    numbers = [number for number in numbers if not _is_inside_a_name(text, number)]
    if not numbers:
        return None
    last = numbers[-1]
    before = text[max(last.start - 16, 0) : last.start]
    if _OPERATOR_BEFORE.search(before) or _OPERATOR_AFTER.match(text, last.end):
        return None  # The 9 of an unfinished 8 * 9 is no answer.
    answer = last_answer(text, numbers)
    unit = _NEXT_WORDS.match(text, last.end)
    return f"{answer} {unit[0].strip(' .')}" if unit and measures(unit[0]) else answer


def _is_inside_a_name(text: str, number: TextSpan) -> bool:
    """As the 2 of H2O and of CO2 is."""
    return re.fullmatch("[A-Z]", text[number.start - 1 : number.start]) is not None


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
    """Moves into a mark the sign, factor, scale or measure of its number, as in `\\boxed{3} million`."""

    def widen(match: re.Match[str]) -> str:
        if not (match["minus"] or match["rest"]) or not plain_number(match["number"]):
            return match[0]
        words = match["text"] or match["word"]
        belongs = not words or measures(words) or re.match(f"{SCALE}|{UNSURE_SCALE}", words)
        gap, rest = match["gap"] or "", match["rest"] or ""
        inside, outside = (f" {words or rest}", gap) if belongs else ("", gap + rest)
        value = f"{match['minus'] or ''}{match['number']}{inside}"
        return match["opening"] + value + match["closing"] + outside if plain_number(value) else match[0]

    text = _FACTOR_AFTER_A_BOX.sub(lambda box: f"\\boxed{{{box[1]}{box[2]}}}" if plain_number(box[1]) else box[0], text)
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
