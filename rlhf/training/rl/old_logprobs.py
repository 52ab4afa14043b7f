"""A correction needs the trainer's log-probabilities from before the step's first update.

If a step has only one update, that update's forward pass computes just those, so they need no pass of their own.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlhf.config.schema.stages import TrainConfig
from rlhf.models.backbone import infer
from rlhf.models.policy import Policy
from rlhf.runtime.runtime import Runtime
from rlhf.training.rl.batch import Batch
from rlhf.training.rl.replay_buffer import MicroBatchTokens


@dataclass(frozen=True)
class OldLogprobs:
    """Where a run gets them from."""

    has_one_update: bool
    can_wait: bool
    """Nothing reads them before the update, and one token's weight needs no other token's."""
    are_all_read: bool
    """Those of the completions that the update leaves out are wanted too, for the KL or for the records."""

    @classmethod
    def of(cls, config: TrainConfig) -> "OldLogprobs":
        algo, train = config.algo, config.train
        is_in_the_reward = algo.kl.coef > 0 and algo.kl.placement in ("token", "sequence")
        is_in_the_advantages = algo.distill.coef > 0 and algo.distill.form == "sampled"
        is_read_sooner = is_in_the_reward or is_in_the_advantages or algo.estimator.path or algo.recompute_logprobs
        has_one_update = train.epochs * train.minibatches == 1
        always_updates = has_one_update and not config.critic.warmup_steps
        can_wait = always_updates and algo.correction.level == "token" and not is_read_sooner
        return cls(has_one_update, can_wait, are_all_read=algo.kl.coef > 0 or config.log.tokens)


class OldFromUpdate:
    """Collects `old` as the update passes over the batch. Every process makes it, and calls `batch`, together."""

    def __init__(
        self, batch: Batch, updated_rows: list[int], policy: Policy, runtime: Runtime, needs_all: bool
    ) -> None:
        self._batch, self._processes = batch, runtime.processes
        self._seen: dict[MicroBatchTokens, Tensor] = {}
        self._old = batch.sampled.clone()
        others = sorted(set(range(len(batch.rows))) - set(updated_rows))
        self._unknown_rows = [] if needs_all else others
        if needs_all and (examples := [example for row in others for example in batch.examples[row]]):
            logprobs = torch.cat(infer(policy, examples, runtime))
            self._old[others] = self._old[others].masked_scatter(batch.mask[others], logprobs)

    def note(self, tokens: MicroBatchTokens, logprobs: Tensor) -> None:
        self._seen[tokens] = logprobs

    def batch(self) -> Batch:
        own = [(tokens.places.numpy(), logprobs.cpu().numpy()) for tokens, logprobs in self._seen.items()]
        for share in self._processes.gather(own):
            for places, logprobs in share:
                self._old.put_(torch.from_numpy(places), torch.from_numpy(logprobs))
        batch = self._batch.with_old(self._old, self._batch.pending_correction)
        assert batch.correction
        return replace(batch, correction=replace(batch.correction, unknown_rows=self._unknown_rows))
