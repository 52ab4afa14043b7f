"""Finds the final answer in a text. Everything here takes linear time."""

import re

from rlhf.rewards.math.marks import TextSpan, last_answer, marked_answer
from rlhf.rewards.math.notations import are_words, notation_verdict
from rlhf.rewards.math.numbers import NUMBER, plain_number, tidy, with_decimal_points
from rlhf.rewards.math.units import LATEX_TEXT, REMARK, UNSURE_SCALE, measures, units_differ, without_remark

LONGEST_BARE_FORMULA = 200
MOST_FORMULAS_IN_A_REMARK = 4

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
