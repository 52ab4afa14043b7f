"""The three calls that a sampler answers, and what it is asked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from rlhf.experience.rollouts import Completion
from rlhf.sampling.stopping import StopRule


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    keys: list[int]
    """One for each completion wanted. A token's random numbers depend on its key and its position alone."""


@dataclass(frozen=True)
class Sampling:
    stop: StopRule
    temperature: float = 1.0
    """0 is greedy, with log-probabilities taken at temperature 1."""
    top_p: float = 1.0
    top_k: int | None = None


OnFinished = Callable[[int, list[Completion]], None]


class Sampler(Protocol):
    name: str

    def refresh(self) -> None:
        """Takes the trainer's current weights. Every process must call this together."""

    def generate(self, requests: Sequence[Request], sampling: Sampling, on_finished: OnFinished) -> None:
        """Reports each request's index and completions as soon as they are all done. Runs no collective."""

    def release(self) -> None:
        """Gives back the memory that generating took."""
