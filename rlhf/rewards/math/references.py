"""Reads the answer column: which answers a row accepts, what each of them means, and what contradicts it."""

import datetime
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction

from rlhf.rewards.base import excerpt
from rlhf.rewards.math.answers import answer_in_prose, is_sentence, marked_answer, with_whole_values
from rlhf.rewards.math.numbers import NUMBER, plain_characters, plain_number, tidy, with_decimal_points
from rlhf.rewards.math.units import LATEX_TEXT, LONGEST_VALUE, REMARK, SCALE, UNSURE_SCALE, split_unit, without_remark

_ANSWER_FIELDS = {
    *("answer", "answers", "target", "targets", "ground_truth", "final_answer", "golden_answers", "solution"),
    *("text", "content", "value", "label", "aliases", "normalized_value", "normalized_aliases"),
}
# Any other field may change what is right, as the `numbers` beside Countdown's `target` do.
_HARMLESS_FIELDS = {
    *("answer_start", "answer_end", "style", "type", "id"),
    *("matched_wiki_entity_name", "normalized_matched_wiki_entity_name"),
}
_SCALE_AS_UNIT = re.compile(rf"(?P<number>[-\d.,]+) +\((?P<unit>{SCALE}[a-zA-Z ]*)\)")
_IN_BRACKETS = re.compile(
    rf"(?P<value>.*?[\d$}}%])\s+\(\s*(?!mod|base|{SCALE}|{UNSURE_SCALE})"
    r"(?P<inside>(?:[^\W\d_]{2,}[ .:]|i\.e\.)[^()]*)\)\.?"
)

# Each pair holds two patterns that exclude each other.
_OPPOSITE_REMARKS = [
    (r"(?<!not )\beven\b|\bnot odd\b", r"(?<!not )\bodd\b|\bnot even\b"),
    (r"(?<!non-)\bpositive\b", r"(?<!non-)\bnegative\b"),
    (r"\bintegers?\b|\\mathbb ?\{?[ZN]", r"\breals?\b|\\mathbb ?\{?R"),
    (r"\bprimes?\b", r"\bcomposite\b"),
]
_DEGREES = r"(?:\\circ|\u00b0|degrees)[\s\\,}]*"
_OPPOSITE_UNITS = [
    (r"\bnorth", r"\bsouth"),
    (r"east(?:ward)?\b(?<!least)", r"west(?:ward)?\b(?<!lowest)(?<!fewest)"),
    (r"\b(?:increase|gain|profit)", r"\b(?:decrease|loss\b)"),
    (r"(?<!-)\bclockwise", r"\b(?:anti|counter)-?clockwise"),
    (r"\bB\.?C\.?E?\b", r"\b(?:A\.?D|C\.?E)\b"),
    (rf"celsius|{_DEGREES}C\b", rf"fahrenheit|{_DEGREES}F\b"),
]
_CONDITION = re.compile(
    r"(?<![\w\\])(?<![-+*/^] )(?<![-+*/^])(?P<variable>[a-zA-Z]) ?"
    r"(?:(?P<least>>=|\u2265|\\geq?(?:slant)?)|(?P<most><=|\u2264|\\leq?(?:slant)?)|(?P<sign>[<>=])) ?"
    rf"(?P<number>(?>{NUMBER.pattern}))(?![\w!]| ?[-+*/^\\(])"
)
_START_OF_ANSWER = re.compile(r"\\boxed|<answer>|####|\banswer(?: is\b|\**:)", re.IGNORECASE)
_END_OF_SENTENCE = re.compile(r"(?<![A-Z])[.!?]\s|</answer>")


class _UnreadableError(Exception):
    pass


def accepted_answers(answer: object, doubt: Callable[[str], None] = lambda problem: None) -> list[str]:
    """A row's answer as texts, any of which is right. There are none where the row has no answer.

    `doubt` is told of an answer that has no clear reading. The data's reader asks that of every row before a run.
    """
    try:
        texts = [text.strip() for text in _texts(answer)]
    except _UnreadableError:
        doubt(
            f"The answer {excerpt(answer)} is no text, number or list of accepted answers, so no completion can match "
            "it. Set data.answer_column to the column or field that holds the answer, such as answer.value, "
            "or score it with a reward function."
        )
        return [str(answer)]
    return list(dict.fromkeys(text for text in texts if text))


def _texts(answer: object) -> list[str]:
    if hasattr(answer, "tolist"):  # NumPy's arrays and numbers.
        answer = answer.tolist()
    match answer:
        case None:
            return []
        case bool():
            return [str(answer), str(answer).lower()]
        case float() if answer != answer:  # pandas writes NaN for a missing value.
            return []
        case float() | Decimal():
            return [str(answer), f"{Decimal(str(answer)).normalize():f}"]
        case str() | int() | Fraction() | datetime.date() | datetime.time():
            return [str(answer)]
        case bytes() if "\ufffd" not in answer.decode(errors="replace"):
            return [answer.decode()]
        case [[*names]] if all(isinstance(name, str) for name in names):
            return _texts(names)
        case [*items] if not any(isinstance(item, list | tuple) for item in items):
            return [text for item in items for text in _texts(item)]
        case {"role": "assistant", "content": content}:
            return _texts(content)
        case Mapping():
            fields = {name for name, value in answer.items() if value is not None} - _HARMLESS_FIELDS
            if fields <= _ANSWER_FIELDS:
                return [text for name in sorted(fields) for text in _texts(answer[name])]
    raise _UnreadableError


def reference_answers(text: str) -> list[str]:
    """The ways to read an accepted answer, which is a bare answer or a worked solution."""
    text = plain_characters(text).strip()
    # A solution that ends in `\boxed{3} million` may answer a question that asks for millions, or one that does not.
    return [reading for form in dict.fromkeys([text, with_whole_values(text)]) for reading in _readings(form)]


def _readings(text: str) -> list[str]:
    as_decimal = with_decimal_points(text)
    if as_decimal != text and NUMBER.fullmatch(split_unit(as_decimal)[0]):
        # 2,5 is a decimal or a list of two. 0,125 and 1.234,5 are no lists.
        may_be_a_list = re.fullmatch(r"-?\d+,[1-9]\d?|-?[1-9]\d*,(?:0|[1-9]\d*)", text)
        return [as_decimal, text] if may_be_a_list else [as_decimal]

    answer = marked_answer(text)
    if answer is None:
        answer = text
    if scaled := _SCALE_AS_UNIT.fullmatch(answer):
        return [scaled["number"], f"{scaled['number']} {scaled['unit']}"]
    value = _without_remarks(answer)
    if not is_sentence(split_unit(value)[0]) or plain_number(value):
        return [value]
    in_prose = answer_in_prose(answer, numeric=False)
    if in_prose is None or _is_only_named(in_prose, answer):
        return [answer]
    return [in_prose, answer]


def _is_only_named(formula: str, sentence: str) -> bool:
    """The letters of "$C$ is not invertible" and "All primes $p$" are what the answer is about."""
    is_a_letter = re.fullmatch("[a-zA-Z]", formula)
    return bool(is_a_letter) and not re.search(rf"(?:\bis|[=:]) ?\$?{formula}\$?\.?$", sentence)


def _without_remarks(answer: str) -> str:
    """A unit in brackets stays, since an answer in another unit is wrong."""
    answer = without_remark(answer)
    in_brackets = _IN_BRACKETS.fullmatch(answer) if len(answer) <= LONGEST_VALUE else None
    if in_brackets is None:
        return answer
    is_a_unit = split_unit(f"1 ({in_brackets['inside']})")[0] == "1"
    return answer if is_a_unit else in_brackets["value"]


def contradicts(reply: str, reference: str) -> bool:
    """As "for odd n" does "for even n". What only one of them says is no contradiction."""
    reference = marked_answer(reference) or reference
    if without_remark(reference) != reference:
        given, expected = _remark(_conclusion(reply)), _remark(reference)
        return _are_opposed(given, expected, _OPPOSITE_REMARKS) or _conditions_differ(given, expected)
    return bool(split_unit(reference)[1]) and _are_opposed(_conclusion(reply), reference, _OPPOSITE_UNITS)


def _conclusion(reply: str) -> str:
    """From the last answer to the end of its sentence, or else the last sentence."""
    starts = [match.start() for match in _START_OF_ANSWER.finditer(reply)]
    if starts:
        return _END_OF_SENTENCE.split(reply[starts[-1] :][:LONGEST_VALUE])[0]
    return _END_OF_SENTENCE.split(reply.rstrip()[-LONGEST_VALUE:])[-1]


def _remark(text: str) -> str:
    start = REMARK.search(text)
    return text[start.start() :] if start else ""


def _are_opposed(first: str, second: str, opposites: list[tuple[str, str]]) -> bool:
    texts = [LATEX_TEXT.sub(r" \1", text) for text in (first, second)]
    for pair in opposites:
        one, other = ({side for side in pair if re.search(side, text, re.IGNORECASE)} for text in texts)
        if one and other and one.isdisjoint(other):
            return True
    return False


def _conditions_differ(first: str, second: str) -> bool:
    one, other = _conditions(first), _conditions(second)
    return any(one[subject].isdisjoint(other[subject]) for subject in one.keys() & other.keys())


def _conditions(remark: str) -> dict[tuple[str, bool], set[tuple[int, Fraction]]]:
    """Each variable's values, and apart from them its bounds, as a direction and a number."""
    found: dict[tuple[str, bool], set[tuple[int, Fraction]]] = defaultdict(set)
    for match in _CONDITION.finditer(tidy(remark)):
        if number := plain_number(match["number"]):
            step = {">": 1, "<": -1}.get(match["sign"], 0)  # For whole numbers, n > 0 is n >= 1.
            direction = 1 if match["least"] else -1 if match["most"] else step
            found[match["variable"], bool(direction)] |= {(direction, number.value), (direction, number.value + step)}
    return found
