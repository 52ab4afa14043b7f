"""Samples and scores groups, spread over the processes. Every process ends up with all of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf.config.schema import SamplingConfig
from rlhf.kernels.types import Drawing
from rlhf.rewards.combine import Rewards, Scoring
from rlhf.runtime.processes import Processes
from rlhf.sampling.sampler import Request, Sampler, Sampling, complete_groups
from rlhf.sampling.stopping import StopRule, model_stop_ids
from rlhf.seeds import derive_seed
from rlhf.types import Group, Metrics, Prompt, Score, ScoredGroups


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
        own_draws = list(by_draw)[self.processes.rank :: self.processes.count]
        requests = []
        for draw in own_draws:
            keys = [derive_seed(self.seed, stream, step, draw, sample) for sample in range(samples)]
            requests.append([Request(by_draw[draw].ids, key, sampling) for key in keys])

        scoring, written = self.rewards.begin(step), {}
        for index, completions in complete_groups(self.sampler, requests):
            draw = own_draws[index]
            prompt = by_draw[draw]
            written[draw] = [replace(one, text=sampling.stop.text(prompt, one.ids)) for one in completions]
            scoring.add(Group(draw, prompt, written[draw]))
        scoring.close()

        for share in self.processes.gather(written):
            written |= share
        groups = [Group(draw, prompt, written[draw]) for draw, prompt in by_draw.items()]
        return Rollout(groups, partial(self._await_scores, groups, scoring))

    def _await_scores(self, groups: list[Group], scoring: Scoring) -> ScoredGroups:
        by_draw: dict[int, list[Score]] = {}
        for share in self.processes.gather(self.processes.on_each(scoring.result)):
            by_draw |= share
        every_score = [score for scores in by_draw.values() for score in scores]
        self.processes.on_each(lambda: self.rewards.check_batch(every_score))
        return [(group, by_draw[group.draw]) for group in groups]
