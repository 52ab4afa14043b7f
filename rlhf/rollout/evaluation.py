"""Samples and scores a model that is not being trained, and measures its KL from another."""

import logging
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import replace
from itertools import chain
from pathlib import Path

from rlhf.config.evaluation import EvalConfig
from rlhf.config.schema import ModelConfig
from rlhf.data.scoring_text import ScoringFormat
from rlhf.errors import UserError
from rlhf.models.compiling import compile_layers
from rlhf.models.distributed import infer
from rlhf.models.loading import Source, load_language_model, load_tokenizer
from rlhf.models.placement import freeze, frozen_copy, prepare_model
from rlhf.models.policy import Policy
from rlhf.models.vocabulary import require_embeddings
from rlhf.rewards.combine import Rewards
from rlhf.rollout.collector import Collector, sampling_settings
from rlhf.rollout.examples import episode_examples
from rlhf.rollout.player import Player
from rlhf.rollout.prompts import BlankPrompts, read_prompts
from rlhf.runs.checkpoint import read_checkpoint
from rlhf.runs.directory import directory_of_checkpoint, seen_from_here
from rlhf.runs.folder import RunFolder
from rlhf.runs.manifest import is_checkpoint
from rlhf.runs.rebuild import model_config, rebuild_model
from rlhf.runtime.runtime import Runtime
from rlhf.sampling.selection import build_sampler
from rlhf.types import Prompt, ScoredGroups

logger = logging.getLogger(__name__)

PROMPTS_AT_ONCE = 256  # Per process, between two notes of progress.
EPISODES_WITHOUT_DATA = 256


class EvaluatedModel:
    """A model, an adapter, a run or a checkpoint, with the prompts as it sees them."""

    def __init__(self, key: str, named: ModelConfig, config: EvalConfig) -> None:
        self.name, self.config, self._checkpoint = named.name, config, None
        folder = Path(named.name).expanduser()
        run = RunFolder(folder)
        if run.has_final_model:
            named = replace(named, name=str(run.model))
        elif run.is_run or is_checkpoint(folder):
            self._checkpoint = read_checkpoint(folder)
            logger.info("%s: taking the checkpoint of step %d.", folder, self._checkpoint[1]["step"])
            start = model_config(self._checkpoint[1])
            self._directory = directory_of_checkpoint(folder, self._checkpoint[1])
            template = named.chat_template or (
                start.chat_template and seen_from_here(start.chat_template, self._directory)
            )
            named = replace(
                named, name=seen_from_here(start.name, self._directory), revision=start.revision, chat_template=template
            )
        self._source = replace(Source.of(named), key=key)
        is_scorer = any("SequenceClassification" in name for name in self._source.config().architectures or ())
        if self._source.base() is not self._source:  # An adapter's config is its base model's.
            is_scorer = is_scorer or ScoringFormat.recorded_in(load_tokenizer(self._source)) is not None
        if is_scorer or (self._checkpoint and self._checkpoint[1]["kind"] == "rm"):
            raise UserError(f"{key}: {self.name!r} scores text and cannot write any. Use it as reward.model.name.")
        prompts = read_prompts(named, config.data, config.rollout.max_new_tokens, config.seed, env=config.env)
        held_out = prompts.data.eval or prompts.training
        if isinstance(held_out, BlankPrompts):
            count = config.eval.max_prompts or len(prompts.data.eval or ()) or EPISODES_WITHOUT_DATA
            held_out = BlankPrompts(count, config.data.system_prompt)
        self.prompts = prompts
        self.tokenizer, self.max_length, self.held_out = prompts.tokenizer, prompts.max_length, held_out

    def rewards(self, runtime: Runtime) -> Rewards:
        """Each model has its own, since a reward function may decode `completion_ids`."""
        return Rewards(
            self.config.reward,
            self.config.score,
            max_new_tokens=self.config.rollout.max_new_tokens,
            total_steps=1,
            columns=self.held_out.columns,
            tokenizer=self.tokenizer,
            runtime=runtime,
        )

    def load(self, runtime: Runtime) -> Policy:
        temperature = self.config.eval.temperature or 1.0
        if self._checkpoint:
            with chdir(self._directory):
                policy = frozen_copy(Policy(rebuild_model(*self._checkpoint), temperature), runtime.dtype)
            self._checkpoint = None
        else:
            policy = Policy(load_language_model(self._source, runtime.dtype), temperature).requires_grad_(False)
        require_embeddings(policy.model, self.tokenizer, (prompt.ids for prompt in self.held_out), self._source.key)
        prepare_model(policy, runtime, self.max_length(policy.model.config), fast_path=self.config.model.fast_path)
        return policy


def common_prompts(models: Sequence[EvaluatedModel], most: int | None) -> list[list[Prompt]]:
    """The same rows for each model, although one's context or tokenizer may have dropped some."""
    first = models[0].held_out
    drawn = first.draw(0, min(len(first), most or len(first)))
    if len(models) == 1:
        return [drawn]

    def identity(prompt: Prompt) -> str:
        return repr((prompt.raw, prompt.columns))

    others = {identity(prompt): prompt for prompt in models[1].held_out}
    common = [prompt for prompt in drawn if identity(prompt) in others]
    if not common:
        raise UserError(f"against: none of the prompts fits {models[1].name!r}. Lower rollout.max_new_tokens.")
    if len(common) < len(drawn):
        logger.warning("%d prompts do not fit %s, and are left out for both.", len(drawn) - len(common), models[1].name)
    return [common, [others[identity(prompt)] for prompt in common]]


def sample_and_score(
    policy: Policy, model: EvaluatedModel, prompts: list[Prompt], player: Player, rewards: Rewards, runtime: Runtime
) -> ScoredGroups:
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
    scored: ScoredGroups = []
    while chunk := prompts[len(scored) : len(scored) + PROMPTS_AT_ONCE * runtime.processes.count]:
        with runtime.tf32():
            samples, first = config.eval.samples, len(scored)
            scored += collector.sample(chunk, samples, sampling, stream="eval", step=0, first_draw=first).await_scores()
        logger.info("%s: %d of %d prompts.", model.name, len(scored), len(prompts))
    return scored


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
