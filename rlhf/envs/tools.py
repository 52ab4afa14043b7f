"""Tools: where the functions come from, their schemas, and how one turn's calls become results."""

import inspect
import json
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from rlhf.config.secrets import plain
from rlhf.envs.base import Action, StepResult
from rlhf.errors import UserError
from rlhf.types import Message, Record, Row
from rlhf.workers.failure import MAX_SUMMARY_CHARS, Failure
from rlhf.workers.user_code import load_module, load_object

logger = logging.getLogger(__name__)

Function = Callable[..., object]
ToolCall = tuple[str, Row]
"""A name, and the arguments."""

UNKNOWN = "unknown"
"""The name on the result of a call whose own could not be read."""
MOST_ITEMS = 100_000
"""Of a list that rewards get."""
_DEEPEST = 8


@dataclass(frozen=True)
class ToolResult:
    text: str
    items: list[object] | None = None
    """If it was a list. As in TRL, reward functions get that, and not its text."""


@dataclass(frozen=True)
class Tool:
    schema: Record
    run: Callable[[Sequence[ToolCall]], Awaitable[list[ToolResult | Failure]]]
    """Runs calls together, of any tools that have this `run`. Raises EnvironmentFailure if the episode cannot go on."""
    is_async: bool = False


class FaultLog:
    """Shows the first fault of each kind. A policy that is still learning to call its tools makes thousands."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, str]] = set()

    def note(self, subject: str, summary: str) -> None:
        kind = (subject, summary.partition(":")[0])
        if kind not in self._seen:
            self._seen.add(kind)
            shown = plain(summary[: 2 * MAX_SUMMARY_CHARS]).rstrip(".")
            logger.warning("%s %s. The model gets an error, and tools/errors counts these.", subject, shown)


def load_functions(paths: Sequence[str], given: Sequence[Function]) -> list[Function]:
    """Those of `env.tools`, and then those that were passed from Python."""
    functions: list[Function] = []
    for path in paths:
        if path.endswith(".py"):
            functions += _public_functions(load_module(path, "env.tools"), path)
        else:
            functions.append(load_object(path, "env.tools"))
    functions += given
    for function in functions:
        if not _is_function(function):
            raise UserError(f"env.tools: {function!r:.80} is no function. An environment's class goes in env.path.")
    return list(dict.fromkeys(functions))


def schema_of(function: Function, key: str) -> Record:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        raise UserError(
            f"{key}: `{function.__name__}` cannot be described to the model: {error}. A tool needs a docstring, and "
            "for each parameter a type hint and an entry under `Args:`. If it is no tool, start its name with _."
        ) from None


def name_of(schema: Record) -> str:
    return schema["function"]["name"]


def result_text(result: object, max_chars: int | None) -> str:
    """Cut long before it is tokenised, which would take minutes for a result of many megabytes."""
    if isinstance(result, list) and result and all(map(_is_content_block, result)):
        text = "\n".join(str(block.get("text", f"[{block['type']} left out]")) for block in result)
    else:
        text = str(result)
    return text[:max_chars].encode(errors="replace").decode()  # A tokenizer refuses half of a character.


def read_result(result: object, max_chars: int) -> ToolResult:
    items = [_builtin_copy(item) for item in result[:MOST_ITEMS]] if isinstance(result, list) else None
    return ToolResult(result_text(result, max_chars), items)


def account_of(failure: Failure) -> str:
    """Completes "The tool ...", and names the key that a slow one needs."""
    return str(failure).replace("its timeout", "env.timeout") if failure.kind == "timeout" else str(failure)


async def answer(
    action: Action, tools: Mapping[str, Tool], max_chars: int, faults: FaultLog, at_once: int | None
) -> StepResult:
    """Results keep the order of the calls."""
    names = [str(call["function"]["name"]) for call in action.calls]
    results = await _run([_read_call(call, tools) for call in action.calls], tools, at_once)

    lists = {}
    messages, errors, first_fault = [], len(action.malformed), None
    for index, call in enumerate(action.calls):
        result = results[index]
        if isinstance(result, Failure):
            errors += 1
            faults.note(f"The tool `{names[index]}`" if names[index] in tools else "A call", account_of(result))
            if names[index] in tools:
                first_fault = first_fault or f"The tool `{names[index]}` {account_of(result)}"
            result = ToolResult(_error_text(result.message, max_chars))
        if result.items is not None:
            lists[index] = result.items
        message: Message = {"role": "tool", "name": names[index], "content": result.text}
        if call.get("id"):
            message["tool_call_id"] = call["id"]
        messages.append(message)
    for reason in action.malformed:
        faults.note("A call", f"was malformed: {reason}")
        messages.append({"role": "tool", "name": UNKNOWN, "content": _error_text(reason, max_chars)})
    return StepResult(messages, tool_calls=len(messages), tool_errors=errors, tool_fault=first_fault, lists=lists)


async def _run(
    calls: Sequence[ToolCall | Failure], tools: Mapping[str, Tool], at_once: int | None
) -> dict[int, ToolResult | Failure]:
    """As in TRL, plain tools run in order, and then the `async` ones together."""
    results: dict[int, ToolResult | Failure] = {}
    together: dict[object, dict[int, ToolCall]] = defaultdict(dict)
    for index, call in enumerate(calls):
        if isinstance(call, Failure):
            results[index] = call
        elif (tool := tools[call[0]]).is_async:
            together[tool.run][index] = call
        else:
            (results[index],) = await tool.run([call])
    for waiting in together.values():
        indices, size = list(waiting), at_once or len(waiting)
        for start in range(0, len(indices), size):
            some = indices[start : start + size]
            run = tools[waiting[some[0]][0]].run
            results.update(zip(some, await run([waiting[index] for index in some]), strict=True))
    return results


def _read_call(call: Record, tools: Mapping[str, Tool]) -> ToolCall | Failure:
    name, arguments = str(call["function"]["name"]), call["function"].get("arguments") or {}
    if name not in tools:
        message = f"Tool {name} not found. The tools are: {', '.join(tools)}."
        return Failure("no tool", f"named no tool: {name}", message=message)
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        message = "The arguments must be a JSON object."
        return Failure("arguments", "got arguments that are no JSON object", message=message)
    return name, arguments


def _builtin_copy(value: object, depth: int = 0) -> object:
    """A copy that needs none of the user's classes, so that any process or a checkpoint can hold it."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, dict) and depth < _DEEPEST:
        return {key if type(key) is int else str(key): _builtin_copy(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < _DEEPEST:
        items = [_builtin_copy(item, depth + 1) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return result_text(value, max_chars=None)


def _error_text(message: str, max_chars: int) -> str:
    """In TRL's form."""
    return str({"error": result_text(message, max_chars)})


def _is_content_block(item: object) -> bool:
    return isinstance(item, dict) and item.get("type") in ("text", "image", "audio")


def _is_function(value: object) -> bool:
    """Also one that a decorator such as `functools.cache` has wrapped."""
    return callable(value) and inspect.isroutine(inspect.unwrap(value))


def _public_functions(module: ModuleType, path: str) -> list[Function]:
    """Those that `__all__` lists, or else those that the file itself defines, in its order."""
    if hasattr(module, "__all__"):
        return [load_object(f"{path}:{name}", "env.tools") for name in module.__all__]
    functions = [
        value
        for name, value in vars(module).items()
        if not name.startswith("_") and _is_function(value) and value.__module__ == module.__name__
    ]
    if not functions:
        raise UserError(f"env.tools: {path} defines no public function. An environment's class goes in env.path.")
    return functions
