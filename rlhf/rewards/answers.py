"""Finds the final answer in a text. Everything here takes linear time."""

import re

from rlhf.rewards.marks import Span, last_answer, marked_answer
from rlhf.rewards.numbers import LATEX_TEXT, NUMBER, plain_number, tidy, with_decimal_points

LONGEST_BARE_FORMULA = 200

_PROSE = re.compile(r"(?<![\\\w])[^\W\d_]{2,}+(?: [^\W\d_]{2}|:)")
_FORMULA = re.compile(r"(?<!\\)\$\$?((?:\\\$|[^$])++)\$(?!\d)|\\[(\[]((?:[^\\]|\\[^()\[\]])++)\\[)\]]")
_OPERATOR_BEFORE = re.compile(
    r"(?:[\d)] ?(?:\*\*|[-+*/^\u00d7\u00f7]|\\times|\\cdot) ?|\\sqrt ?|\u221a|[\^_]|\}(?=\{))\{?$"
)
_OPERATOR_AFTER = re.compile(r" ?(?:\\pi|\\sqrt|[\u03c0\u221a])|\^|[\u00b2\u00b3]")
_ARITHMETIC = re.compile(r"(?:[-+*/^\u00d7\u00f7\d\s.,(){}]|\\(?:times|cdot|div|left|right))*+")
_BRACKETS_AROUND = re.compile(r"\s*(?:\\left)?\((.*?)(?:\\right)?\)\s*", re.DOTALL)

_STATEMENT = re.compile(r"\banswer(?: is\b|\**:)[\s:*]*", re.IGNORECASE)
_END_OF_STATEMENT = re.compile(r"[.!](?=\s)|\n|\b(?:because|since|after|which|given)\b")
SECOND_THOUGHTS = re.compile(
    r"\b(?:wait|actually|however|but|instead|or|maybe|perhaps|correction|mistake|wrong|incorrect)\b|\bno[,.!]",
    re.IGNORECASE,
)


def accepted_answers(answer: object) -> list[str]:
    """A row's answer as texts, any of which is right. There are none where the row has no answer."""
    answers = answer if isinstance(answer, list | tuple) else [answer]
    given = [one for one in answers if one is not None and one == one]  # pandas writes NaN for a missing value.
    texts = [str(one).strip() for one in given]
    return [text for text in texts if text]


def reference_answers(text: str) -> list[str]:
    """The ways to read an entry of the answer column, which is a bare answer or a worked solution."""
    as_decimal = with_decimal_points(text)
    if as_decimal != text and NUMBER.fullmatch(as_decimal):
        # 2,5 is a decimal or a list of two. 0,125 and 1.234,5 are no lists.
        may_be_a_list = re.fullmatch(r"-?\d+,[1-9]\d?|-?[1-9]\d*,0", text)
        return [as_decimal, text] if may_be_a_list else [as_decimal]

    answer = marked_answer(text)
    if answer is None:
        answer = text.strip()
    if _is_sentence(answer):
        answer = _answer_in_prose(answer, numeric=False) or answer
    return [answer]


def final_answer(reply: str, *, numeric: bool) -> str | None:
    """What a reply commits to. Where the reference is not `numeric`, a bare formula counts too."""
    if numeric:
        reply = with_decimal_points(reply)

    marked = marked_answer(reply)
    if marked is not None:
        if not _is_sentence(marked):
            return _later_final_number(reply, marked) or marked
        return _answer_in_prose(marked, numeric) or (None if numeric else marked)

    reply = reply.strip()
    if not numeric and len(reply) <= LONGEST_BARE_FORMULA and not _is_sentence(reply):
        return reply
    return _answer_in_prose(reply, numeric)


def quick_verdict(answer: str, reference: str) -> bool | None:
    """Whether they are the same, or None where that takes algebra."""
    if answer == reference:
        return True
    if not answer:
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


def _later_final_number(reply: str, marked: str) -> str | None:
    """The 9 of `\\boxed{4} ... The final answer is 9.`, where the box held only a step on the way."""
    _, found, rest = reply.rpartition("final answer is")
    if not found or not plain_number(marked) or marked_answer(rest) is not None:
        return None
    statement = _last_statement(found + rest)
    return statement if plain_number(statement) else None


def _is_sentence(text: str) -> bool:
    return _PROSE.search(LATEX_TEXT.sub("", text)) is not None


def _answer_in_prose(text: str, numeric: bool) -> str | None:
    """What "the answer is" introduces, or else the last number or formula."""
    statement = _last_statement(text)
    if re.search(r"\d", statement) or (not numeric and _FORMULA.search(statement)):
        text = statement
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


def _formulas(text: str) -> list[Span]:
    return [Span(*match.span(), match[1] or match[2]) for match in _FORMULA.finditer(text)]


def _last_formula(text: str) -> str | None:
    formulas = _formulas(text)
    if not formulas or NUMBER.search(text, formulas[-1].end):
        return None
    return last_answer(text, formulas)


def _last_value(text: str) -> str | None:
    """The last number, or the formula that it is only a part of, such as `$2\\pi$`."""
    formulas = [formula for formula in _formulas(text) if re.search(r"\d", formula.content)]
    if not formulas or NUMBER.search(text, formulas[-1].end) or _is_sentence(formulas[-1].content):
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
    numbers = [Span(*match.span(), match[0]) for match in NUMBER.finditer(text)]
    numbers = [number for number in numbers if not _is_inside_a_name(text, number)]
    if not numbers:
        return None
    last = numbers[-1]
    before = text[max(last.start - 12, 0) : last.start]
    if _OPERATOR_BEFORE.search(before) or _OPERATOR_AFTER.match(text, last.end):
        return None  # The 9 of an unfinished 8 * 9 is no answer.
    return last_answer(text, numbers)


def _is_inside_a_name(text: str, number: Span) -> bool:
    """As the 2 of H2O and of CO2 is."""
    return re.fullmatch("[A-Z]", text[number.start - 1 : number.start]) is not None
