"""What every reward source takes and gives. Worker processes import this, so it stays free of torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from rlhf.types import Completion, Episode, Messages, Prompt
from rlhf.workers.failure import Failure


@dataclass(frozen=True)
class Sample:
    """One episode, with all that a source may ask about it."""

    step: int
    draw: int
    index: int
    episode: Episode
    stop_token: str = ""
    context: str | None = None
    """The text that the last turn saw, if that is more than the prompt."""
    environment: object = None
    """The instance of the user's class, or a Snapshot of it. Only that can go to a worker."""

    @property
    def prompt(self) -> Prompt:
        return self.episode.prompt

    @property
    def completion(self) -> Completion:
        """The last turn's, which is the answer."""
        return self.episode.turns[-1].completion

    @property
    def answer(self) -> object:
        return self.prompt.columns.get("answer")

    @property
    def transcript(self) -> str:
        """The whole sequence as the policy saw and wrote it."""
        context = self.context or self.prompt.text
        return context + self.completion.text.removeprefix(self.prompt.opening) + self.stop_token

    def __str__(self) -> str:
        prompt = excerpt(as_text(self.prompt.raw))
        completion = excerpt(self.completion.text)
        return f"row {self.index} of group {self.draw} at step {self.step} (prompt {prompt}, completion {completion})"


@dataclass(frozen=True)
class RewardResult:
    """What one source says about one sample."""

    value: float | list[float] | None = None
    """A list holds one reward for each token. None, with no failure, means that the source does not apply."""
    extras: dict[str, float] = field(default_factory=dict)
    failure: Failure | None = None


Pending = Callable[[], list[RewardResult]]
"""Waits for the outcomes of samples that were submitted."""

Start = Literal["each_group", "whole_batch", "when_asked"]
"""When a source begins. The first two work in the background, the last on the thread that asks for the outcomes."""


class Reward(ABC):
    starts: Start = "when_asked"
    label: str = ""
    """What messages call it, beside its key."""
    fingerprint: str | None = None
    """Of a reward model's weights, so that a resumed run can tell if they were replaced."""

    @property
    def reads_environments(self) -> bool:
        """Whether it looks at the episodes' instances of an environment's class, which must then still be alive."""
        return False

    @abstractmethod
    def submit(self, samples: list[Sample]) -> Pending:
        """Returns at once. Calling the result gives one outcome for each sample."""

    def wait_until_ready(self) -> None:  # noqa: B027
        """Raises UserError if the source cannot work."""

    def close(self) -> None:  # noqa: B027
        """Ends its processes and threads, whatever they are doing."""


def as_text(prompt: str | Messages) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n\n".join(str(message.get("content") or "") for message in prompt)


def excerpt(value: object, limit: int = 60) -> str:
    """Short and quoted, with control characters escaped."""
    shown = repr(value)
    return shown if len(shown) <= limit else f"{shown[: limit // 2]}...{shown[-limit // 2 :]}"


def printable(text: str) -> str:
    """An exception may quote the policy, whose escape sequences must not reach the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)
