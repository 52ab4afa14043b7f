"""What passes between an episode and its environment. It is all text and messages: tokens are the rollout's."""

from dataclasses import dataclass, field

from rlhf.types import Messages, Record


class EnvironmentFailure(Exception):
    """The environment raised, hung or died, and its episode cannot go on. A tool's fault is only an error result."""

    def __init__(self, message: str, blameless: bool = False) -> None:
        super().__init__(message)
        self.blameless = blameless
        """The episode is not known to have caused it."""


@dataclass(frozen=True)
class ResetResult:
    messages: Messages
    """The whole conversation before the first turn."""
    tools: list[Record]
    """The schemas of the tools, as chat templates take them."""


@dataclass(frozen=True)
class Action:
    """One turn of the policy."""

    text: str
    calls: list[Record] = field(default_factory=list)
    """As in an assistant message's `tool_calls`."""
    malformed: list[str] = field(default_factory=list)
    """Why each further call cannot be run."""


@dataclass(frozen=True)
class StepResult:
    messages: Messages
    """The reply: a result for each call and then one for each malformed call, or a game's observation."""
    reward: float | None = None
    terminated: bool = False
    truncated: bool = False
    tool_calls: int = 0
    """With the malformed ones."""
    tool_errors: int = 0
    tool_fault: str | None = None
    """The first error of a tool that exists. A malformed call, or one to no tool, is the model's own doing."""
    lists: dict[int, list[object]] = field(default_factory=dict)
    """The results that were lists, by their place in `messages`."""
