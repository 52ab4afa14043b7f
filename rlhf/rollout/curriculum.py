"""Which prompts a run trains on, and when."""

from copy import copy, deepcopy
from typing import Self

from rlhf.config.schema.stages import TrainConfig
from rlhf.data.prompts import PromptSet
from rlhf.types import Prompt, Record, ScoredGroups


class Curriculum:
    """Passes over the data again and again. A subclass can choose by what it has observed."""

    def __init__(self, prompts: PromptSet) -> None:
        self.prompts = prompts
        self.state: Record = {}
        """All that it has learned, as JSON. Checkpoints hold it, and it travels with each request for a batch."""

    def choose(self, cursor: int, count: int) -> list[Prompt]:
        """The prompts that follow the run's first `cursor`.

        They may depend on the arguments and `state` alone, since other processes and a resumed run choose them again.
        """
        return self.prompts.draw(cursor, count)

    def observe(self, scored: ScoredGroups) -> None:
        """Updates `state` with the groups that a step has trained on."""

    def at(self, state: Record) -> Self:
        """A copy that knows only this much. Under `rollout.lag`, batches from several states are under way at once."""
        other = copy(self)
        other.state = deepcopy(state or self.state)
        return other


def build_curriculum(config: TrainConfig, prompts: PromptSet) -> Curriculum:
    return Curriculum(prompts)
