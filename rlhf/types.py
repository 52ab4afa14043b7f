"""The types that every package shares. A prompt is answered by a group of completions, and each gets a score.

They are plain Python values, because they cross processes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict

Kind = Literal["train", "sft", "rm"]
"""The command that made a run."""

Row = dict[str, Any]
"""One row of the user's data, by column. Its values are whatever the file holds."""

Record = dict[str, Any]
"""A JSON object, as a run's files hold them."""

Metrics = dict[str, float]

Callback = Callable[[int, Metrics], bool | None]
"""Called with a step's number and metrics. True ends the run."""

RewardFunction = Callable[..., object]


class Message(TypedDict):
    """One message of a conversation, as chat templates read it. Further fields pass through to the template."""

    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[Record]]
    available_tools: NotRequired[list[Record]]
    """On a conversation's first message: the schemas that the template gets as `tools`."""


Messages = list[Message]


@dataclass(frozen=True)
class Prompt:
    raw: str | Messages
    """As the data has it, with no template applied."""
    content: str | Messages
    """After `data.prompt_template`, `data.system_prompt` and `data.chat`: messages if the chat template applies."""
    text: str
    """Exactly what the model sees."""
    ids: list[int]
    columns: Row = field(default_factory=dict)
    """The row's other columns, with the answer column also as `answer`."""
    opening: str = ""
    """What the template wrote on the model's behalf, such as `<think>`. Rewards see it as the completion's start."""


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    """As sampled, with the stop token."""
    logprobs: list[float]
    entropy: float
    """Summed over the tokens."""
    finish_reason: Literal["stop", "length"]
    text: str = ""
    """What is scored: the prompt's opening and the tokens, without the stop token."""


@dataclass(frozen=True)
class Group:
    """The completions of one drawn prompt. It is known by its draw, never by its text."""

    draw: int
    prompt: Prompt
    completions: list[Completion]


@dataclass(frozen=True)
class Score:
    total: float | None
    """The weighted sum over sources, after penalties and clipping; None when the completion is unscored."""
    by_source: dict[str, float | None]
    """Each source's own value, before its weight."""
    per_token: list[float] | None = None
    """Weighted per-token rewards, one for each of the completion's ids. They are not part of `total`."""
    extras: dict[str, float] = field(default_factory=dict)
    """Further figures by metric name, such as `reward/judge/failed`. A step logs each one's mean."""


ScoredGroups = list[tuple[Group, list[Score]]]
