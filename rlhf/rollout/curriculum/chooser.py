"""Runs a run's curriculum and its hints."""

from copy import copy, deepcopy
from functools import cached_property
from random import Random
from statistics import fmean
from typing import TypeVar

from rlhf.chat.renderer import Renderer
from rlhf.config.schema.curriculum import AGENTS_TAKE_NO_HINTS
from rlhf.config.schema.rewards import CodeSource, InstructionsSource
from rlhf.config.schema.stages import TrainConfig
from rlhf.errors import UserError
from rlhf.rollout.curriculum.adaptive import Adaptive
from rlhf.rollout.curriculum.base import Choice, Curriculum, GroupResult, Rows
from rlhf.rollout.curriculum.hints import Hints
from rlhf.rollout.curriculum.memory import Column
from rlhf.rollout.curriculum.own import KEY, OwnCurriculum
from rlhf.rollout.curriculum.solutions import with_hint
from rlhf.rollout.prompts import BlankPrompts, Prompts
from rlhf.runtime.distributed.processes import Processes
from rlhf.runtime.seeds import derive_seed
from rlhf.types import Metrics, Prompt, Record
from rlhf.workers.user_code import load_object

Part = TypeVar("Part", Curriculum, Hints)


class PromptChooser:
    """It holds no state, since under `rollout.lag` batches from several are under way at once. The first is `{}`.

    Every process calls `choose` and `observe` together. The main one answers for all, whatever a user's class does.
    """

    def __init__(self, config: TrainConfig, prompts: Prompts, processes: Processes, own_class: object = None) -> None:
        self._config, self._prompts, self._processes = config, prompts, processes
        settings, lag, training = config.curriculum, config.rollout.lag, prompts.training
        rows = Rows(training)
        by = Column(training, "curriculum.by", settings.by) if settings.by else None
        self.hints: Hints | None = None
        if settings.hint_column:
            _require_a_reward_for_the_rest(config)
            self.hints = Hints(settings.hint_column, settings.pass_score, training, by, config.seed, lag)
        self._curriculum = Curriculum(rows)
        if settings.path:
            self._curriculum = OwnCurriculum(rows, load_object(settings.path, KEY) if own_class is None else own_class)
        elif settings.name == "adaptive" and not isinstance(training, BlankPrompts):  # Those are all alike.
            self._curriculum = Adaptive(rows, by, settings.revisits, lag)

    def choose(self, state: Record, cursor: int, count: int) -> list[Choice]:
        return self._processes.on_main(lambda: self._choose(state, cursor, count))

    def observe(self, state: Record, results: list[GroupResult]) -> tuple[Record, Metrics]:
        """Returns the next state."""
        return self._processes.on_main(lambda: self._observe(deepcopy(state), results))

    def prompt(self, choice: Choice) -> Prompt:
        prompt = self._prompts.training[choice.row]
        return with_hint(prompt, choice.hint, self._renderer, self._prompts) if choice.hint else prompt

    def _choose(self, state: Record, cursor: int, count: int) -> list[Choice]:
        chosen = self._curriculum_at(state, "choose", cursor).choose(cursor, count)
        choices = [one if isinstance(one, Choice) else Choice(one) for one in chosen]
        if self._config.env.has_agent and any(one.hint for one in choices):
            raise UserError(f"{KEY}: choose gave a hint, and {AGENTS_TAKE_NO_HINTS} Return the rows alone.")
        if not self.hints:
            return choices
        hints = _at(self.hints, state.get("hints"))
        return [Choice(one.row, one.hint or hints.hint(one.row, at)) for at, one in enumerate(choices, start=cursor)]

    def _observe(self, state: Record, results: list[GroupResult]) -> tuple[Record, Metrics]:
        curriculum = self._curriculum_at(state, "observe", results[0].position)
        metrics = dict(curriculum.observe(results) or {})
        state["rows"] = curriculum.state
        if self.hints:
            hints = _at(self.hints, state.get("hints"))
            metrics |= hints.observe(results)
            state["hints"] = hints.state
        if self.hints or any(result.hint for result in results):
            metrics["hinted"] = fmean(bool(result.hint) for result in results)
            if unhinted := [score for result in results if not result.hint for score in result.scores]:
                metrics["unhinted_reward"] = fmean(unhinted)
        return state, {f"curriculum/{name}": value for name, value in metrics.items()}

    def _curriculum_at(self, state: Record, method: str, cursor: int) -> Curriculum:
        curriculum = _at(self._curriculum, state.get("rows"))
        curriculum.random = Random(derive_seed(self._config.seed, "curriculum", method, cursor))
        return curriculum

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self._prompts.tokenizer, self._config.model.chat_template_kwargs)


def _require_a_reward_for_the_rest(config: TrainConfig) -> None:
    """Otherwise a hint makes right completions fail, and so the hints grow."""
    paying = {name: source for name, source in config.reward.items() if source.weight}
    if paying and all(isinstance(source, CodeSource | InstructionsSource) for source in paying.values()):
        raise UserError(
            f"reward.{min(paying)} checks a whole reply, and would get only what follows a hint. Set "
            "curriculum.hint_column=null. `rlhf sft` can learn from the solutions first."
        )


def _at(part: Part, state: Record | None) -> Part:
    other = copy(part)
    other.state = deepcopy(part.state) if state is None else state
    return other
