"""Plays and scores groups of episodes, spread over the processes. Every process ends up with all of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf.config.schema.rollout import SamplingConfig
from rlhf.kernels.types import Drawing
from rlhf.rewards.combine import Rewards, Scoring
from rlhf.rewards.failed import fill_from_batch
from rlhf.rollout.failures import Failures
from rlhf.rollout.interleaving import Interleaver
from rlhf.rollout.player import Attempt, Player
from rlhf.runtime.distributed.processes import Processes
from rlhf.runtime.seeds import derive_seed
from rlhf.sampling.base import Sampler, Sampling
from rlhf.sampling.engine.engine import Engine, RetryingEngine
from rlhf.sampling.stopping import StopRule, model_stop_ids
from rlhf.types import Episode, Group, Metrics, Prompt, Score, ScoredGroups

SEEDS = 2**31  # Any library takes a seed below this.


def sampling_settings(
    config: SamplingConfig, temperature: float, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> Sampling:
    stop_ids = model_stop_ids(model, tokenizer) | set(config.stop_ids)
    stop = StopRule(config.max_new_tokens, stop_ids, config.stop, tokenizer)
    return Sampling(stop, Drawing(temperature, config.top_k or 0, config.top_p, config.min_p))


@dataclass(frozen=True)
class Rollout:
    """Sampled groups whose scoring is under way."""

    groups: list[Group]
    await_scores: Callable[[], ScoredGroups]
    """Every process must call this together, once."""
    metrics: Metrics = field(default_factory=dict)
    scoring: Scoring | None = None
    """This process's share of it."""


class Collector:
    def __init__(self, sampler: Sampler, player: Player, rewards: Rewards, processes: Processes, seed: int) -> None:
        self.sampler = RetryingEngine(sampler) if isinstance(sampler, Engine) else sampler
        self.player, self.rewards = player, rewards
        self.processes, self.seed = processes, seed
        self._failures = Failures(processes)

    def sample(
        self,
        prompts: Sequence[Prompt],
        samples: int,
        sampling: Sampling,
        *,
        stream: str,
        step: int,
        first_draw: int = 0,
        is_scored: bool = True,
    ) -> Rollout:
        """`stream` and `step` pick the random numbers. Nothing about the processes does, nor any tool's speed."""
        by_draw = dict(enumerate(prompts, start=first_draw))
        seeds = {draw: self._environment_seed(stream, step, draw) for draw in by_draw}
        keeps_instances = is_scored and self.rewards.reads_environments
        attempts: dict[int, list[Attempt]] = {}
        for draw in list(by_draw)[self.processes.rank :: self.processes.count]:
            keys = [derive_seed(self.seed, stream, step, draw, sample) for sample in range(samples)]
            attempts[draw] = self.player.attempts(
                by_draw[draw], keys, seeds[draw], sampling, keeps_instances, is_held_out=stream == "eval"
            )

        def group_of(draw: int) -> Group:
            episodes = [played[draw][sample] for sample in range(samples)]
            return Group(draw, by_draw[draw], episodes, seeds[draw] if self.player.is_seeded else None)

        scoring, interleaver = self.rewards.begin(step), Interleaver(self.sampler)
        places = [(draw, sample) for draw in attempts for sample in range(samples)]
        played: dict[int, dict[int, Episode]] = defaultdict(dict)

        def play() -> None:
            for index, episode in interleaver.play([attempts[draw][sample].steps for draw, sample in places]):
                draw, sample = places[index]
                played[draw][sample] = episode
                if is_scored and len(played[draw]) == samples:
                    scoring.add(group_of(draw), [attempt.instance for attempt in attempts[draw]])
            if is_scored:
                scoring.close()

        self.processes.on_each(play)

        own = {draw: {sample: one.with_arrays() for sample, one in group.items()} for draw, group in played.items()}
        shares, env_seconds = zip(*self.processes.gather((own, interleaver.env_seconds)), strict=True)
        for share in shares:
            played |= share
        groups = [group_of(draw) for draw in by_draw]
        self._failures.observe([episode for group in groups for episode in group.episodes], step)
        metrics = {"time/env": max(env_seconds)} if any(env_seconds) else {}
        held = [attempts[draw][sample] for draw, sample in places]
        return Rollout(groups, partial(self._await_scores, groups, scoring, held), metrics, scoring)

    def score(self, groups: list[Group], step: int) -> Rollout:
        """Starts to score groups that were sampled earlier."""
        scoring = self.rewards.begin(step)
        for group in groups[self.processes.rank :: self.processes.count]:
            scoring.add(group)
        scoring.close()
        return Rollout(groups, partial(self._await_scores, groups, scoring, []), scoring=scoring)

    def _environment_seed(self, stream: str, step: int, draw: int) -> int:
        run_seed = 0 if stream == "eval" else self.seed  # Every seed is evaluated on the same tasks.
        return derive_seed(run_seed, "env", stream, step, draw) % SEEDS

    def _await_scores(self, groups: list[Group], scoring: Scoring, attempts: list[Attempt]) -> ScoredGroups:
        by_draw = gather_scores(scoring.result, self.rewards.check_batch, self.processes)
        for attempt in attempts:
            attempt.release()
        return [(group, by_draw[group.draw]) for group in groups]


def gather_scores(
    own: Callable[[], dict[int, list[Score]]], check: Callable[[list[Score]], None], processes: Processes
) -> dict[int, list[Score]]:
    """All processes' scores, by draw. If one fails to score, or its `check` of them fails, they all raise."""
    by_draw: dict[int, list[Score]] = {}
    for share in processes.gather(processes.on_each(own)):
        by_draw |= share
    processes.on_each(lambda: check([score for scores in by_draw.values() for score in scores]))
    return fill_from_batch(by_draw)
