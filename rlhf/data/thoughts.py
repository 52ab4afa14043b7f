"""The tags that models reason between, such as `<think>` and `</think>`."""

import re

_NAME = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_OPENING = rf"<{_NAME}>|\[THINK\]|<\|channel>thought"
_CLOSING = re.compile(rf"</{_NAME}>|\[/THINK\]|<channel\|>")
_LEADING_OPENING = re.compile(rf"\s*(?:{_OPENING})\s*")
_TRAILING_OPENING = re.compile(rf"(?:{_OPENING})\s*\Z")
_ANY_TAG = re.compile(rf"{_OPENING}|{_CLOSING.pattern}|<\|channel>")
_IRREGULAR_CLOSINGS = {"[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}


def is_reasoning_tag(token: str) -> bool:
    return _ANY_TAG.fullmatch(token) is not None


def has_closing_tag(text: str) -> bool:
    return _CLOSING.search(text) is not None


def open_thought(prompt: str) -> str:
    """The opening tag that a prompt ends in, with the space after it, or ""."""
    match = _TRAILING_OPENING.search(prompt[-100:])
    return match[0] if match else ""


def without_opening_tag(text: str) -> str:
    match = _LEADING_OPENING.match(text)
    return text[match.end() :] if match else text


def split_thought(text: str) -> tuple[str, str, str]:
    """The reasoning, its closing tag and the answer. The first two are empty where there is no such tag."""
    match = _CLOSING.search(text)
    if not match:
        return "", "", text
    return text[: match.start()], match[0], text[match.end() :]


def finish_thought(opened: str, reasoning: str, reply: str) -> str:
    """What a model writes after the prompt has `opened` a thought: any reasoning, the closing tag and the answer."""
    reply = without_opening_tag(reply)
    thought, closing, answer = split_thought(reply)
    if closing:
        return reply if thought.strip() else reasoning + reply
    tag = opened.strip()
    closing = _IRREGULAR_CLOSINGS.get(tag) or "</" + tag[1:]
    if opened.endswith("\n") and tag not in _IRREGULAR_CLOSINGS:
        closing = f"\n{closing}\n\n"
    return reasoning + closing + answer
