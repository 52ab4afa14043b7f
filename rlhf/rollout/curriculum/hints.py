"""Adaptive hints: the reply to a row that is too hard starts with some of a solution, and less as the model learns.

How much is a level, which rises where no completion passes and falls where some do. It is the sum of three parts: one
for all rows, one for the row's pools, and its own. So a row that is new starts at what others like it have needed.
"""

from collections import defaultdict
from random import Random
from statistics import fmean

from rlhf.data.prompts import PromptSet
from rlhf.errors import UserError
from rlhf.literals import parse_literal
from rlhf.rollout.curriculum.base import Choice, GroupResult
from rlhf.rollout.curriculum.memory import Column, pools_of, remember
from rlhf.rollout.curriculum.solutions import cuts
from rlhf.runtime.seeds import derive_seed
from rlhf.types import Metrics, Record

WIDTH = 0.5
"""A hint's share is drawn from this far below the level, so that several lengths are tried at once."""
HIGHEST_LEVEL = 1 + WIDTH / 2
UNHINTED_SHARE = 1 / 8
"""Of the groups, whatever their level. They train the task itself, and show how the model does on it."""
GAIN = 0.5
"""The most that a step moves each part of a level."""
ROWS_CHECKED = 2000


class Hints:
    """Goes with any curriculum. Its state is kept as a curriculum's is."""

    def __init__(
        self, column: str, pass_score: float, prompts: PromptSet, by: Column | None, seed: int, lag: int
    ) -> None:
        self._pass_score, self._prompts, self._by, self._seed = pass_score, prompts, by, seed
        self._gain = GAIN / (lag + 1) ** 0.5  # A change shows only that many steps later, so it would overshoot.
        self.state: Record = {"overall": {}, "pools": {}, "rows": {}}
        self._column = Column(prompts, "curriculum.hint_column", column)
        if not self.example():
            raise UserError(
                f"curriculum.hint_column={column}: no hint can be cut from any of the first rows. A hint "
                "is the start of a solution, before its answer appears. Name a column whose text has several steps."
            )

    def example(self) -> Choice | None:
        """The first row that can have a hint, with its longest."""
        for row in self._prompts.indices(0, min(len(self._prompts), ROWS_CHECKED)):
            if lengths := self._cuts(row):
                return Choice(row, self._solution(row)[: lengths[-1]])
        return None

    def hint(self, row: int, position: int) -> str:
        is_withheld, below = self._luck(position)
        share = self._level(row) - below
        if is_withheld or share <= 0:
            return ""
        lengths = [0, *self._cuts(row)]
        return self._solution(row)[: min(lengths, key=lambda length: abs(length - share * lengths[-1]))]

    def observe(self, results: list[GroupResult]) -> Metrics:
        pushes: dict[tuple[str, str], list[float]] = defaultdict(list)
        for result in results:
            if (push := self._push(result)) is not None:
                for table, keys in self._parts(result.row).items():
                    for key in keys:
                        pushes[table, key].append(push)
        # By the mean, so that a larger batch moves a level more surely, but no further.
        for (table, key), own in pushes.items():
            remember(self.state[table], key, self.state[table].get(key, 0.0) + self._gain * sum(own) / (len(own) + 1))

        shares = [len(one.hint) / max(len(self._solution(one.row)), len(one.hint), 1) for one in results]
        return {"hint_share": fmean(shares)}

    def _luck(self, position: int) -> tuple[bool, float]:
        """Whether the group gets no hint, and otherwise how far below the level its share is."""
        random = Random(derive_seed(self._seed, "hint", position))
        return random.random() < UNHINTED_SHARE, WIDTH * random.random()

    def _parts(self, row: int) -> dict[str, list[str]]:
        return {"overall": [""], "pools": pools_of(self._by, row), "rows": [str(row)]}

    def _level(self, row: int) -> float:
        parts = [[self.state[table].get(key, 0.0) for key in keys] for table, keys in self._parts(row).items()]
        return min(max(sum(fmean(part) for part in parts if part), 0.0), HIGHEST_LEVEL)

    def _push(self, result: GroupResult) -> float | None:
        """Which way the group moves its level. None if it says nothing of that, or the level can go no further.

        The two ways balance where one completion passes in about five, or in two for groups of one.
        """
        if not result.scores or not self._cuts(result.row):
            return None
        level = self._level(result.row)
        if passes := sum(score > self._pass_score for score in result.scores):
            return -passes / len(result.scores) if level > 0 else None
        is_withheld, _ = self._luck(result.position)
        return 1.0 if level < HIGHEST_LEVEL and not is_withheld else None

    def _solution(self, row: int) -> str:
        value = self._column.value(row)
        steps = parse_literal(value) if isinstance(value, str) and value.startswith("[") else value  # As in a CSV file.
        if isinstance(steps, list) and all(isinstance(step, str) for step in steps):
            return "\n".join(steps)
        return value.replace("\r\n", "\n") if isinstance(value, str) else ""

    def _cuts(self, row: int) -> list[int]:
        solution = self._solution(row)
        return cuts(solution, self._prompts[row].columns.get("answer")) if solution else []
