"""What `train`, `sft`, `rm` and `dpo` each give the one driver: a step, an evaluation, and their state."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from rlhf.data.mixture import Mixture
from rlhf.errors import UserError
from rlhf.runtime.optimizer import Learner
from rlhf.runtime.out_of_memory import Phases
from rlhf.types import Metrics, Record


class Objective(Protocol):
    total_steps: int
    training_data: Mixture[Any]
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


@runtime_checkable
class SamplesAhead(Protocol):
    """An objective whose weights have already sampled for later steps. A checkpoint holds those batches."""

    def in_flight(self, step: int) -> list[Record]: ...

    def restore_in_flight(self, batches: list[Record]) -> None: ...


@runtime_checkable
class ReadsReference(Protocol):
    """An objective that needs the starting model's figures for its steps, and keeps no copy of that model."""

    def read_reference(self, file: Path, step: int, state: Record) -> None:
        """Called while the weights are still the starting ones. The run will go on from `step` and `state`."""


def require_same_inputs(fingerprints: Sequence[dict[str, str]]) -> None:
    """Takes each process's. They read the data and the models themselves, perhaps from another machine's disk."""
    seen: dict[str, str] = {}
    for key, fingerprint in (pair for own in fingerprints for pair in own.items()):
        if seen.setdefault(key, fingerprint) != fingerprint:
            raise UserError(
                f"{key}: the processes did not all read the same content. Give every machine the same files."
            )
