"""The optimiser steps on one step's experience: PPO-clip for the policy, and a clipped regression for the critic."""

from collections import defaultdict
from itertools import accumulate
from statistics import fmean

import torch
from torch import Tensor, nn

from rlhf.algo.losses import aggregation_weights, clipped_policy_loss, kl_loss, value_loss
from rlhf.config.schema import AlgoConfig
from rlhf.kernels.transfer import to_device
from rlhf.models.backbone import Backbone
from rlhf.models.distributed import local_micro_batches
from rlhf.models.head import TokenLoss
from rlhf.models.packing import Example, MicroBatch
from rlhf.training.batch import Experience
from rlhf.training.models import Models
from rlhf.types import Metrics


class Updates:
    def __init__(
        self, models: Models, experience: Experience, algo: AlgoConfig, kl_coef: float, max_new_tokens: int
    ) -> None:
        self.models, self.experience, self.batch = models, experience, experience.batch
        self.runtime, self.algo, self.max_new_tokens = models.runtime, algo, max_new_tokens
        self.kl_coef = kl_coef if self.algo.kl.placement == "loss" else 0.0
        self.examples = self.batch.all_examples
        self.places = self.batch.mask.flatten().nonzero().squeeze(1).split([len(one.read) for one in self.examples])
        """For each example, where its tokens are in a flattened [N, T] tensor."""
        self._first_example = [0, *accumulate(map(len, self.batch.examples))]
        self._series: dict[str, list[float]] = defaultdict(list)
        self._gap: float | None = None
        self.trained_tokens = 0

    def update_policy(self, rows: Tensor) -> None:
        weights, learner = self._weights(rows), self.models.learners["model"]
        totals = torch.zeros(2, device=self.runtime.device)  # The loss, and the count of clipped tokens.
        gap = torch.zeros((), device=self.runtime.device)

        def loss_of(module: nn.Module, part: MicroBatch) -> Tensor:
            tokens = _Tokens(self, part)
            clipped = torch.zeros_like(tokens.owner, dtype=torch.bool)
            loss, logprobs = module(tokens.examples, self._token_loss(tokens, tokens.of(weights), clipped))
            if not part.filler:
                totals.add_(torch.stack([loss.detach(), clipped.sum()]))
                if self._gap is None:
                    differences = (logprobs - tokens.of(self.batch.sampled)).abs()
                    gap.clamp_(min=differences.nan_to_num(torch.inf).max())
            return loss

        trained_rows = self._with_gradient(rows)
        self.trained_tokens += int(self.batch.mask[trained_rows].sum())
        parts = self._micro_batches(self.models.policy, trained_rows, whole=self.algo.loss.ratio != "token")
        norm = learner.update(parts, loss_of, totals.zero_)
        shares = self.runtime.processes.gather((*totals.tolist(), gap.item()))
        losses, clipped_counts, gaps = zip(*shares, strict=True)
        if self._gap is None:
            self._gap = max(gaps)
        self._series["policy/clip_fraction"].append(sum(clipped_counts) / int(self.batch.mask[rows].sum()))
        self._record("policy", sum(losses), norm)

    def update_critic(self, rows: Tensor) -> None:
        critic, old_values, returns = self.models.critic, self.batch.values, self.experience.returns
        assert critic and old_values is not None and returns is not None
        weights, total = self._weights(rows), torch.zeros((), device=self.runtime.device)

        def loss_of(module: nn.Module, part: MicroBatch) -> Tensor:
            tokens = _Tokens(self, part)
            values = module(tokens.examples).squeeze(1)
            errors = value_loss(values, tokens.of(old_values), tokens.of(returns), self.algo.loss.value_clip)
            loss = (errors * tokens.of(weights)).sum()
            if not part.filler:
                total.add_(loss.detach())
            return loss

        learner = self.models.learners["critic"]
        norm = learner.update(self._micro_batches(critic, rows.tolist()), loss_of, total.zero_)
        self._record("critic", sum(self.runtime.processes.gather(total.item())), norm)

    def metrics(self) -> Metrics:
        """Means over the minibatches."""
        metrics = {name: fmean(values) for name, values in self._series.items()}
        for role, learner in self.models.learners.items():
            prefix = "policy" if role == "model" else role
            metrics[f"{prefix}/skipped_updates"] = learner.counts["skipped"]
            if f"{prefix}/grad_norm" in metrics:
                metrics[f"{prefix}/lr"] = learner.lr
        return metrics if self._gap is None else metrics | {"policy/logprob_gap": self._gap}

    def _token_loss(self, tokens: "_Tokens", weights: Tensor, clipped: Tensor) -> TokenLoss:
        settings, batch = self.algo.loss, self.batch
        old, advantages = tokens.of(batch.old), tokens.of(self.experience.advantages)
        correction = tokens.of(batch.correction.weights) if batch.correction else None
        ref = tokens.of(batch.ref) if self.kl_coef and batch.ref is not None else None

        def loss(logprobs: Tensor, entropy: Tensor | None, span: slice) -> Tensor:
            terms, clipped[span] = clipped_policy_loss(
                logprobs, old[span], advantages[span], settings, tokens.owner[span]
            )
            if correction is not None:
                terms = terms * correction[span]
            if ref is not None:
                terms = terms + self.kl_coef * kl_loss(logprobs, ref[span], old[span], self.algo.kl.estimator)
            if entropy is not None:
                terms = terms - settings.entropy_coef * entropy
            return (terms * weights[span]).sum()

        return TokenLoss(loss, needs_entropy=settings.entropy_coef > 0, per_token=settings.ratio == "token")

    def _with_gradient(self, rows: Tensor) -> list[int]:
        """Without a KL or entropy term, a completion whose advantages are all zero needs no pass."""
        if self.kl_coef or self.algo.loss.entropy_coef:
            return rows.tolist()
        useful = rows[self.experience.advantages[rows].any(1)].tolist()
        # One pass is kept, so that the processes stay in step and the sampler is still checked against the trainer.
        return useful or [min(rows.tolist(), key=lambda row: sum(map(len, self.batch.examples[row])))]

    def _weights(self, rows: Tensor) -> Tensor:
        """[N, T], with the whole minibatch's denominator: skipped completions and other processes' count too."""
        weights = torch.zeros_like(self.batch.old)
        weights[rows] = aggregation_weights(self.batch.mask[rows], self.algo.loss.aggregation, self.max_new_tokens)
        return weights

    def _micro_batches(self, model: Backbone, rows: list[int], whole: bool = False) -> list[MicroBatch]:
        """This process's, with indices into `examples`. With `whole`, an episode's examples stay in one."""
        chosen = [index for row in rows for index in range(self._first_example[row], self._first_example[row + 1])]
        together = [len(self.batch.examples[row]) for row in rows] if whole else 1
        plan = local_micro_batches(model, [self.examples[index] for index in chosen], self.runtime, together)
        return [MicroBatch([chosen[index] for index in part.indices], part.filler) for part in plan]

    def _record(self, prefix: str, loss: float, norm: float | None) -> None:
        if norm is not None:
            self._series[f"{prefix}/loss"].append(loss)
            self._series[f"{prefix}/grad_norm"].append(norm)


class _Tokens:
    """A micro-batch's policy tokens, flat, in the order in which a model returns them."""

    def __init__(self, updates: Updates, part: MicroBatch) -> None:
        self.examples: list[Example] = [updates.examples[index] for index in part.indices]
        self._places = torch.cat([updates.places[index] for index in part.indices])
        self._device = updates.runtime.device
        _, episodes = (self._places // updates.batch.mask.shape[1]).unique(return_inverse=True)
        self.owner = to_device(episodes, self._device)

    def of(self, per_token: Tensor) -> Tensor:
        return to_device(per_token.take(self._places), self._device)
