"""Samples and scores a model that is not being trained, and measures its KL from another."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from rlhf.config.schema.fields import FROM_PYTHON
from rlhf.config.schema.inference import EvalConfig
from rlhf.config.schema.model import ModelConfig
from rlhf.data.prompts import PromptSet
from rlhf.data.splits import EvalRows, TrainedPrompts, as_training_data, leave_out_trained
from rlhf.errors import UserError
from rlhf.models.backbone import infer
from rlhf.models.compiling import compile_layers
from rlhf.models.placement import freeze
from rlhf.models.policy import Policy
from rlhf.rewards.combine import Rewards
from rlhf.rollout.collector import Collector, sampling_settings
from rlhf.rollout.examples import episode_examples
from rlhf.rollout.named_model import NamedModel
from rlhf.rollout.player import Player
from rlhf.rollout.prompts import BlankPrompts
from rlhf.runs.folder import RunFolder
from rlhf.runs.trained_prompts import read_trained_prompts
from rlhf.runtime.runtime import Runtime
from rlhf.sampling.selection import build_sampler
from rlhf.types import Prompt, RewardFunction, ScoredGroups

logger = logging.getLogger(__name__)

PROMPTS_AT_ONCE = 256  # Per process, between two notes of progress.
EPISODES_WITHOUT_DATA = 256

PromptsBySet = dict[str, list[Prompt]]


class EvaluatedModel(NamedModel):
    """With the held-out prompts as it sees them."""

    config: EvalConfig

    def __init__(
        self,
        key: str,
        named: ModelConfig,
        config: EvalConfig,
        rows: object,
        eval_rows: EvalRows | None,
        functions: Mapping[str, RewardFunction] | None,
    ) -> None:
        run = RunFolder.holding(Path(named.name).expanduser())
        self.recorded_run = run if run and run.trained_prompts_file.exists() else None
        """The model's run, if that says what it was trained on. Otherwise `data.train` is taken to."""
        read = partial(super().__init__, key, named, config=config, eval_rows=eval_rows, functions=functions)
        held_out_alone = replace(config.data, train=None, weights=None)
        is_from_python = config.data.train == FROM_PYTHON and rows is None
        if config.data.held_out_sets and (self.recorded_run or is_from_python):
            read(held_out_alone)
        else:
            try:
                read(config.data, rows=rows)
            except UserError as error:
                if not (config.data.held_out_sets and config.data.train):
                    raise
                read(held_out_alone)  # The training data need not be at hand.
                logger.warning("The prompts could not be compared with data.train. %s", error)

        held_out = self.prompts.data.eval or self.prompts.training
        if isinstance(held_out, BlankPrompts):
            count = config.eval.max_prompts or len(self.prompts.data.eval or ()) or EPISODES_WITHOUT_DATA
            held_out = BlankPrompts(count, config.data.system_prompt)
        self.held_out = held_out

    def leave_out(self, trained: TrainedPrompts) -> None:
        parts = self.held_out.parts
        if not parts:  # The environment sets new tasks.
            return
        if self.prompts.data.eval:
            parts = leave_out_trained(parts, trained, keep=self.config.data.overlap == "keep")
        elif not self.recorded_run or any(trained.holds(part).any() for part in parts):
            parts = as_training_data(parts)
        self.held_out = self.held_out.with_parts(parts)


def common_prompts(models: Sequence[EvaluatedModel], most: int | None) -> list[PromptsBySet]:
    """The same rows for each model, although one's context or tokenizer may have dropped some.

    What either model was trained on is left out for both.
    """
    models[0].leave_out(read_trained_prompts(model.recorded_run for model in models if model.recorded_run))
    drawn = {name: prompts.first(most) for name, prompts in models[0].held_out.by_set().items()}
    if len(models) == 1:
        return [drawn]
    theirs, their_sets = {}, models[1].held_out.by_set()
    for name in drawn:
        drawn[name], theirs[name] = _in_both(drawn[name], their_sets[name], models[1].name)
    return [drawn, theirs]


def _in_both(drawn: list[Prompt], theirs: PromptSet, their_name: str) -> tuple[list[Prompt], list[Prompt]]:
    def identity(prompt: Prompt) -> str:
        return repr((prompt.raw, prompt.columns))

    others = {identity(prompt): prompt for prompt in theirs}
    common = [prompt for prompt in drawn if identity(prompt) in others]
    if not common:
        raise UserError(f"against: none of the prompts fits {their_name!r}. Lower rollout.max_new_tokens.")
    if len(common) < len(drawn):
        logger.warning("%d prompts do not fit %s, and are left out for both.", len(drawn) - len(common), their_name)
    return common, [others[identity(prompt)] for prompt in common]


def sample_and_score(
    policy: Policy, model: EvaluatedModel, sets: PromptsBySet, player: Player, rewards: Rewards, runtime: Runtime
) -> dict[str, ScoredGroups]:
    """With the random numbers of `train`'s own evaluation, and the same ones for both models."""
    config = model.config
    sampler = build_sampler(policy, runtime, config.rollout)
    runtime.announce(sampler.name)
    if config.model.compile:  # Only if asked: it serves the one pass for the KL, which seldom repays compiling.
        compile_layers(policy)
    if runtime.sharded:
        freeze(policy, runtime)
    collector = Collector(sampler, player, rewards, runtime.processes, config.seed)
    sampling = sampling_settings(config.rollout, config.eval.temperature or 0.0, policy.model, model.tokenizer)

    def answer(prompts: list[Prompt]) -> ScoredGroups:
        scored: ScoredGroups = []
        while chunk := prompts[len(scored) : len(scored) + PROMPTS_AT_ONCE * runtime.processes.count]:
            samples, first = config.eval.samples, len(scored)
            scored += collector.sample(chunk, samples, sampling, stream="eval", step=0, first_draw=first).await_scores()
            logger.info("%s: %d of %d prompts.", model.name, len(scored), len(prompts))
        return scored

    with runtime.tf32():
        return {name: answer(prompts) for name, prompts in sets.items()}


def kl_by_prompt(scored: ScoredGroups, other: Policy, prompts: list[Prompt], runtime: Runtime) -> list[float]:
    """For each prompt, the mean over the first model's episodes of log p(its tokens) - log p_other(its tokens).

    The other model reads its own form of a prompt. A conversation with an environment it reads as it was played.
    """
    examples = [
        [episode_examples(one if one.has_environment else replace(one, prompt=prompt)) for one in group.episodes]
        for (group, _), prompt in zip(scored, prompts, strict=True)
    ]
    outputs = iter(infer(other, list(chain.from_iterable(chain.from_iterable(examples))), runtime))
    means = []
    for (group, _), by_episode in zip(scored, examples, strict=True):
        gaps = [
            sum(episode.logprobs) - sum(next(outputs).double().sum().item() for _ in parts)
            for episode, parts in zip(group.episodes, by_episode, strict=True)
        ]
        means.append(sum(gaps) / len(gaps))
    return means
