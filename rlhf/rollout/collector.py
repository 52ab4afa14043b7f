"""Samples and scores groups, spread over the processes. Every process ends up with all of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlhf.config.schema import SamplingConfig
from rlhf.kernels.types import Drawing
from rlhf.rewards.combine import Rewards, Scoring
from rlhf.runtime.processes import Processes
from rlhf.sampling.sampler import Request, Sampler, Sampling, complete_groups
from rlhf.sampling.stopping import StopRule, model_stop_ids
from rlhf.seeds import derive_seed
from rlhf.types import Group, Prompt, ScoredGroups


def sampling_settings(config: SamplingConfig, temperature: float, model: Any, tokenizer: Any) -> Sampling:
    stop = StopRule(
        config.max_new_tokens, model_stop_ids(model, tokenizer) | set(config.stop_ids), config.stop, tokenizer
    )
    return Sampling(stop, Drawing(temperature, config.top_k or 0, config.top_p, config.min_p))


@dataclass(frozen=True)
class Rollout:
    """Sampled groups whose scoring is under way."""

    groups: list[Group]
    _scoring: Scoring
    _collector: "Collector"

    def scored(self) -> ScoredGroups:
        """Waits for the scores. Every process must call this together, once."""
        shares = self._collector.processes.gather(self._scoring.result())
        by_draw = {draw: scores for share in shares for draw, scores in share.items()}
        self._collector.rewards.check_batch([score for scores in by_draw.values() for score in scores])
        return [(group, by_draw[group.draw]) for group in self.groups]


@dataclass(frozen=True)
class Collector:
    sampler: Sampler
    rewards: Rewards
    processes: Processes
    seed: int

    def sample(
        self,
        prompts: Sequence[Prompt],
        samples: int,
        sampling: Sampling,
        *,
        stream: str,
        step: int,
        first_draw: int = 0,
    ) -> Rollout:
        """`stream` and `step` pick the random numbers. Nothing about the processes does."""
        by_draw = dict(enumerate(prompts, start=first_draw))
        own = list(by_draw)[self.processes.rank :: self.processes.count]
        keys = {draw: [derive_seed(self.seed, stream, step, draw, sample) for sample in range(samples)] for draw in own}
        requests = [[Request(by_draw[draw].ids, key, sampling) for key in keys[draw]] for draw in own]
        scoring, written = self.rewards.begin(step), {}
        for index, completions in complete_groups(self.sampler, requests):
            draw, prompt = own[index], by_draw[own[index]]
            written[draw] = [replace(one, text=sampling.stop.text(prompt, one.ids)) for one in completions]
            scoring.add(Group(draw, prompt, written[draw]))
        scoring.close()
        for share in self.processes.gather(written):
            written |= share
        return Rollout([Group(draw, prompt, written[draw]) for draw, prompt in by_draw.items()], scoring, self)
