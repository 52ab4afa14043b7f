"""What a function's signature says about how to call it."""

import functools
import inspect
import re
from collections.abc import Callable
from inspect import Parameter
from types import CodeType

_MESSAGE_TYPE = re.compile(r"dict|mapping|message|conversation", re.IGNORECASE)
_TEXT_TYPE = re.compile(r"(?:list|sequence|iterable)\[(?:union\[)?str\b|\| str\]", re.IGNORECASE)


class Signature:
    def __init__(self, function: Callable[..., object]) -> None:
        try:
            signature = inspect.signature(function)
        except ValueError:  # Compiled code may have no signature.
            signature = inspect.Signature([Parameter("kwargs", Parameter.VAR_KEYWORD)])
        parameters = signature.parameters.values()
        named = [one for one in parameters if one.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)]

        self.names = [one.name for one in named]
        self.required = [one.name for one in named if one.default is Parameter.empty]
        self.takes_any_keyword = any(one.kind is Parameter.VAR_KEYWORD for one in parameters)
        self.returns_a_function = "Callable" in str(signature.return_annotation)
        # As text, since `from __future__ import annotations` leaves them so, and they may name what is not imported.
        self._annotations = {one.name: str(one.annotation) for one in named if one.annotation is not Parameter.empty}

    def takes(self, name: str) -> bool:
        return self.takes_any_keyword or name in self.names

    def asks_for_messages(self, name: str) -> bool:
        """Whether the parameter's annotation allows lists of messages, and no text."""
        annotation = self._annotations.get(name, "")
        return _MESSAGE_TYPE.search(annotation) is not None and not self.allows_text(name)

    def asks_for_text(self, name: str) -> bool:
        """Whether it allows text, and no lists of messages."""
        return self.allows_text(name) and _MESSAGE_TYPE.search(self._annotations[name]) is None

    def asks_for_a_string(self, name: str) -> bool:
        return self._annotations.get(name) in ("str", str(str))

    def allows_text(self, name: str) -> bool:
        return _TEXT_TYPE.search(self._annotations.get(name, "")) is not None


def strings_in(function: Callable[..., object]) -> set[str]:
    """The string constants of its body: `kwargs["trainer_state"]` names a keyword just as a parameter does."""
    if isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    routine = function if inspect.isroutine(function) else type(function).__call__
    constants = [getattr(routine, "__code__", None)]
    for constant in constants:
        if isinstance(constant, CodeType):
            constants.extend(constant.co_consts)
    return {constant for constant in constants if isinstance(constant, str)}
