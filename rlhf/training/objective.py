"""What `train`, `sft` and `rm` each give the one driver: a step, an evaluation, and their state."""

from typing import Protocol

from rlhf.runtime.learner import Learner
from rlhf.runtime.phases import Phases
from rlhf.types import Metrics, Record


class Objective(Protocol):
    total_steps: int
    has_held_out: bool
    sampler_name: str | None
    learners: dict[str, Learner]
    """By role. The one called `model` is the run's result."""
    state: Record
    """The JSON values that a checkpoint holds beside the learners."""
    fingerprints: dict[str, str]
    """By config key: what must be the same for a run to go on, although the config cannot show it."""

    def step(self, step: int, phases: Phases) -> tuple[Metrics, list[Record]]:
        """Trains on one batch. Returns its metrics, and a record of each completion."""

    def evaluate(self) -> tuple[Metrics, list[Record]]: ...

    def merit(self, evaluation: Metrics) -> float | None:
        """Higher is better. It picks the best checkpoint."""

    def prepare_to_save(self) -> None:
        """Brings `state` up to date with the weights, before a checkpoint or the final model is written."""
