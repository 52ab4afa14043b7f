"""The `curriculum` keys."""

from dataclasses import dataclass, field
from typing import Literal

from rlhf.config.schema.env import EnvConfig
from rlhf.config.schema.fields import LATE_PATH, PUBLIC, Count, check_code_path
from rlhf.errors import UserError

AGENTS_TAKE_NO_HINTS = "an agent writes its own prompts, so no hint can start its reply."


@dataclass
class CurriculumConfig:
    name: Literal["uniform", "adaptive"] = "uniform"
    """How prompts are chosen. `uniform` passes over the data, and `adaptive` prefers the prompts whose completions are
    likely to differ in score."""
    by: str | None = None
    """A column, such as a level or a kind, whose rows with the same value share what is known of them. It serves
    `adaptive` and hints. A list counts under each of its items."""
    revisits: Count = 0
    """The most extra visits that `adaptive` gives a row whose scores differ far more than most rows' do."""
    hint_column: str | None = None
    """A column of worked solutions. The reply to a prompt that is too hard starts with some of its solution."""
    pass_score: float = 0.5
    """A completion passes if its score is above this. Hints grow where none passes, and shrink where some do."""
    path: str | None = field(default=None, metadata=PUBLIC | LATE_PATH)
    """Your own subclass of `rlhf.Curriculum`, as `file.py:Name`. It replaces the named one."""

    @property
    def is_adaptive(self) -> bool:
        return self.name == "adaptive" and not self.path

    def check(self, env: EnvConfig) -> None:
        check_code_path(self.path, "curriculum.path", "class")
        if self.hint_column and env.has_agent:
            raise UserError(f"This run has hints, and {AGENTS_TAKE_NO_HINTS} Set curriculum.hint_column=null.")
