"""The study's tasks: their rows, and the keys that every arm shares."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rlhf.runs.records import write_records

from . import problems

SHARED = (
    "algo.kl.coef=0",
    "train.precision=bf16",
    "train.warmup_steps=5",
    "eval.temperature=0",
)


@dataclass(frozen=True)
class Task:
    name: str
    splits: Callable[[], problems.Splits]
    own_keys: tuple[str, ...]
    column: str
    """The one that tells kinds of row apart."""
    lr: float
    """The middle of GRPO's grid, from first trials at rates of 1e-5 to 8e-5."""
    variant: str = ""
    """Other rows, under the settings that were tuned for `name`."""

    @property
    def label(self) -> str:
        return f"{self.variant}-{self.name}" if self.variant else self.name

    def write(self, folder: Path) -> None:
        if not self.file(folder, "test").exists():
            splits = self.splits()
            for split in ("train", "validation", "test"):
                write_records(self.file(folder, split), splits[split])

    def file(self, folder: Path, split: str) -> Path:
        return folder / "data" / f"{self.label}-{split}.jsonl"

    def keys(self, folder: Path, held_out: str) -> list[str]:
        data = [f"data.train={self.file(folder, 'train')}", f"data.eval={self.file(folder, held_out)}"]
        return [*SHARED, *data, *self.own_keys, f"eval.group_by={self.column}"]


STOPS_WITH_THE_ANSWER = "reward.math.require_stop=true"
FOLLOWS = ("reward.instructions.require_stop=true", "data.ignore_columns=[origin,subject]")

CHAINS = Task("chains", problems.chains, (STOPS_WITH_THE_ANSWER, "rollout.max_new_tokens=72"), "level", lr=1e-5)
QUIZ = Task("quiz", problems.quiz, (STOPS_WITH_THE_ANSWER, "rollout.max_new_tokens=32"), "kind", lr=1.6e-5)
INSTRUCTIONS = Task(
    "instructions", problems.instructions, (*FOLLOWS, "rollout.max_new_tokens=64"), "instruction_id_list", lr=3e-5
)
TASKS = {task.name: task for task in (QUIZ, CHAINS, INSTRUCTIONS)}

FRESH_CHAINS = replace(CHAINS, variant="fresh", splits=partial(problems.chains, seed=1))
"""Drawn anew, so that nothing was chosen on its rows."""
SHORT_QUIZ = replace(QUIZ, variant="short", splits=problems.short_quiz)
VARIANTS = (FRESH_CHAINS, SHORT_QUIZ)
