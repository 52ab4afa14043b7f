"""The calls that a sampler answers, and what it is asked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rlhf.kernels.types import Drawing
from rlhf.sampling.stopping import StopRule
from rlhf.types import Completion, ModelInput


@dataclass(frozen=True)
class SamplingParams:
    stop: StopRule
    drawing: Drawing = field(default_factory=Drawing)


@dataclass(frozen=True, eq=False)
class SamplingRequest:
    """One completion. To continue an earlier one, start the prompt with its prompt and its tokens."""

    prompt: ModelInput
    key: int
    """A seed. A token's random numbers depend on this and on its position in the completion alone."""
    sampling: SamplingParams


Finished = list[tuple[SamplingRequest, Completion]]


class Sampler(Protocol):
    name: str

    def load_weights(self) -> None:
        """Takes the trainer's current weights, while no request is open. Every process must call this together."""

    def submit(self, request: SamplingRequest) -> None:
        """At any time between `load_weights` and `release`."""

    def step(self) -> Finished:
        """Advances the open requests, and returns those that ended. Runs no collective."""

    def release(self) -> None:
        """Gives back the memory that sampling took, and drops any open request."""


def complete_groups(
    sampler: Sampler, groups: Sequence[Sequence[SamplingRequest]]
) -> Iterator[tuple[int, list[Completion]]]:
    """A whole rollout. Yields each group's index and completions as soon as they are all done."""
    group_of = {request: index for index, group in enumerate(groups) for request in group}
    missing = [len(group) for group in groups]
    completions: dict[SamplingRequest, Completion] = {}
    sampler.load_weights()
    try:
        for request in group_of:
            sampler.submit(request)
        while len(completions) < len(group_of):
            for request, completion in sampler.step():
                index = group_of[request]
                completions[request] = completion
                missing[index] -= 1
                if not missing[index]:
                    yield index, [completions[member] for member in groups[index]]
    finally:
        sampler.release()
