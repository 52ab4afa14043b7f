"""Reads the letter that answers a multiple-choice question."""

import re

from rlhf.rewards.math.answers import SECOND_THOUGHTS, TextSpan, last_answer, marked_answer
from rlhf.rewards.math.units import LATEX_TEXT

_DRESSING = re.compile(r"[*$`]|\\[()\[\] ,]")
_REFERENCE = re.compile(r"\(?(?P<letter>[A-Ja-j])\)?\.?|\(?(?P<lead>[A-J])\)\s+(?P<text>.+)", re.DOTALL)

# A letter on its own: no part of a word, an abbreviation or a formula.
_LETTER = re.compile(
    r"(?<![\w'\\^_/+=-])(?<!\w\.)(?<![+=] )(?<!\w\()"
    r"(?:\((?P<enclosed>[A-Ja-j])\)|(?P<bare>[A-J])|(?P<lower>[a-j])(?=[.)]?\Z))"
    r"(?![\w'^(-]|\.\w| ?[+=^] ?\w)",
    re.ASCII,
)
# After "A" or "I", these words show that it is a letter, and neither the article nor the pronoun.
_FOLLOWS_A_LETTER = r"(?:is|was|or|and|because|since|as|seems|fits|matches)\b"
_ORDINARY_WORD = re.compile(rf"[AI] (?!{_FOLLOWS_A_LETTER})[a-z\d]|I (?:was|and)\b")
_ANNOUNCEMENT = re.compile(
    r"(?:\banswer|\b(?:correct|right|best) (?:option|choice|one))(?: is| would be| must be)?[\s:-]*"
    r"(?:(?:option|choice|letter) )?\Z"
    r"|\bI(?: would| will|'d|'ll)? (?:choose|pick|select|go with) (?:(?:option|choice) )?\Z",
    re.IGNORECASE,
)
_ENDORSEMENT = re.compile(r"\)? is (?:the )?(?:correct|right|best|answer)\b")
_REJECTION_BEFORE = re.compile(r"(?:\bnot|n't|\brather than|\binstead of) (?:be )?(?:option |choice )?\Z")
_REJECTION_AFTER = re.compile(r"\)? (?:is|was) (?:not|wrong|incorrect|false|invalid)\b|\)? (?:isn't|cannot|can't)")
_ALTERNATIVE = re.compile(r"\b(?:or|maybe|perhaps|possibly)[ ,]*(?:option |choice )?\Z", re.IGNORECASE)
_MATHS = re.compile(r"[\d\\+=^/-]")
_CONTEXT = 40


def reference_choice(reference: str) -> tuple[str, str | None] | None:
    """The letter of a reference such as `B`, `(b)` or `B) Paris`, and the option's text if it has one."""
    match = _REFERENCE.fullmatch(_undress(reference))
    if match is None:
        return None
    return (match["letter"] or match["lead"]).upper(), match["text"]


def chosen_letter(reply: str) -> str | None:
    """The one option that a reply commits to, in capitals. None if it names none, or hedges between several."""
    marked = marked_answer(reply)
    text = _undress(reply if marked is None else marked)
    letters = [letter for letter in _letters(text) if not _is_rejected(text, letter)]
    if not letters:
        return None
    if marked is not None and _is_part_of_a_formula(text, letters[0]):
        return None

    announced = [letter for letter in letters if _is_announced(text, letter)]
    if announced:
        choice = announced[-1]
    elif len({letter.content for letter in letters}) == 1:
        choice = letters[0]
    else:
        return None
    return None if _is_hedged(text, choice, letters) else choice.content


def _undress(text: str) -> str:
    return _DRESSING.sub(lambda match: " " * (match[0] == "\\ "), LATEX_TEXT.sub(r"\1", text)).strip()


def _letters(text: str) -> list[TextSpan]:
    return [
        TextSpan(*match.span(), match[0].strip("()").upper())
        for match in _LETTER.finditer(text)
        if not _ORDINARY_WORD.match(text, match.start())
    ]


def _before(text: str, letter: TextSpan) -> str:
    return text[max(letter.start - _CONTEXT, 0) : letter.start]


def _is_part_of_a_formula(text: str, letter: TextSpan) -> bool:
    if letter.start == 0 or _is_announced(text, letter):
        return False
    is_bare_lower_case = text[letter.start].islower()
    return " " not in text or is_bare_lower_case or bool(_MATHS.search(text, 0, letter.start))


def _is_rejected(text: str, letter: TextSpan) -> bool:
    return bool(_REJECTION_BEFORE.search(_before(text, letter)) or _REJECTION_AFTER.match(text, letter.end))


def _is_announced(text: str, letter: TextSpan) -> bool:
    return bool(_ANNOUNCEMENT.search(_before(text, letter)) or _ENDORSEMENT.match(text, letter.end))


def _is_hedged(text: str, choice: TextSpan, letters: list[TextSpan]) -> bool:
    """Whether another letter stands beside the choice, or is offered after it."""
    position = letters.index(choice)
    up_to_choice = last_answer(text, letters[: position + 1])
    with_the_next = last_answer(text, letters[position : position + 2])
    if "," in up_to_choice or "," in with_the_next:
        return True
    others = [letter for letter in letters[position:] if letter.content != choice.content]
    if any(_ALTERNATIVE.search(_before(text, letter)) for letter in others):
        return True
    # "The answer is B. No, wait, it is C."
    ends_on_another = bool(others) and others[-1].end >= len(text.rstrip(".!) "))
    return ends_on_another and SECOND_THOUGHTS.search(text, choice.end) is not None
