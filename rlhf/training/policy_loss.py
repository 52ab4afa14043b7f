"""All that the policy minimises in a minibatch: its loss, the KL term, the entropy bonus and the teacher's term."""

from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor

from rlhf.algo.correction import bounded_ratio
from rlhf.algo.distillation import generalized_jsd, kl_divergence
from rlhf.algo.losses import Loss, LossInput, LossOutput, kl_loss
from rlhf.config.schema.algo import AlgoConfig
from rlhf.errors import UserError
from rlhf.models.lm_head import TokenLoss
from rlhf.models.policy import Teacher
from rlhf.training.batch import Experience
from rlhf.training.own_loss import run_own_loss
from rlhf.training.tokens import Tokens


class PolicyLoss:
    def __init__(
        self,
        loss: Loss,
        experience: Experience,
        algo: AlgoConfig,
        kl_coef: float,
        teacher: Teacher | None,
        is_only_update: bool,
    ) -> None:
        self._loss, self._experience, self._algo = loss, experience, algo
        self._kl_coef = kl_coef if algo.kl.placement == "loss" else 0.0
        batch = experience.batch
        # Then `old` is what this very pass gives. Another pass would round otherwise, and get tokens clipped for that.
        self._is_old_itself = bool(batch.pending_correction) or (is_only_update and batch.old is not batch.sampled)
        self._is_own = algo.loss.path is not None
        self.teacher = teacher if algo.distill.form == "vocabulary" else None
        """None if its word is in the advantages already."""
        self.needs_whole_completions = self._is_own or algo.loss.ratio != "token"
        self.acts_without_advantage = bool(self._is_own or self._kl_coef or algo.loss.entropy_coef or self.teacher)
        self.sums: dict[str, Tensor] = {}
        """Each metric's sum over the tokens that this process has passed."""
        self.failure: UserError | None = None
        """A user's loss has failed here. The other processes are waiting for this one's gradient, so it goes on."""

    def of(self, tokens: Tokens, weights: Tensor, is_alone: bool) -> TokenLoss:
        """`weights` [N, T] sum the minibatch's tokens. `is_alone` says that no other process waits for this one."""
        settings, batch = self._algo.loss, self._experience.batch
        weights, every_old = tokens.of(weights), tokens.of(batch.old)
        sampled, advantages = tokens.of(batch.sampled), tokens.of(self._experience.advantages)
        ref = None if batch.ref is None else tokens.of(batch.ref)
        correction = tokens.of(batch.correction.weights) if batch.correction else None
        columns = batch.columns(tokens.rows) if self._is_own else {}
        # A loss that treats each token by itself can take any chunk of them as one row.
        to_rows, to_flat = (tokens.pad, tokens.unpad) if self.needs_whole_completions else (_one_row, torch.flatten)

        def loss(logprobs: Tensor, entropy: Tensor | None, span: slice) -> Tensor:
            old = logprobs.detach() if self._is_old_itself else every_old[span]
            given = LossInput(
                logprobs=to_rows(logprobs),
                old_logprobs=to_rows(old),
                ref_logprobs=None if ref is None else to_rows(ref[span]),
                advantages=to_rows(advantages[span]),
                mask=to_rows(torch.ones_like(logprobs, dtype=torch.bool)),
                sampler_logprobs=to_rows(sampled[span]),
                entropy=to_rows(entropy) if entropy is not None and settings.needs_entropy else None,
                columns=columns,
            )
            losses, metrics = self._run(given, is_alone)
            self._add(tokens, {name: to_flat(values) for name, values in metrics.items()})

            terms = to_flat(losses)
            if correction is not None:
                terms = terms * correction[span]
            elif batch.pending_correction:
                terms = terms * bounded_ratio(old - sampled[span], batch.pending_correction).weights
            if self._kl_coef and ref is not None:
                terms = terms + self._kl_coef * kl_loss(logprobs, ref[span], old, self._algo.kl.estimator)
            if entropy is not None:
                terms = terms - settings.entropy_coef * entropy
            return (terms * weights[span]).sum()

        return TokenLoss(
            loss,
            needs_entropy=settings.needs_entropy or settings.entropy_coef > 0,
            per_token=not self.needs_whole_completions,
            vocabulary_loss=self._teachers_term(self.teacher, tokens, weights) if self.teacher else None,
        )

    def _run(self, batch: LossInput, is_alone: bool) -> LossOutput:
        if not self._is_own:
            return cast(LossOutput, self._loss(batch, self._algo.loss))
        try:
            return run_own_loss(self._loss, batch, self._algo.loss)
        except UserError as error:
            if is_alone:
                raise
            self.failure = self.failure or error
            return batch.logprobs * torch.nan, {}  # Every process then skips the optimiser's step.

    def _teachers_term(self, teacher: Teacher, tokens: Tokens, weights: Tensor) -> Callable[[slice, Tensor], Tensor]:
        settings = self._algo.distill
        with torch.no_grad():
            logits = teacher(tokens.examples, all_logits=True)

        def loss(span: slice, student: Tensor) -> Tensor:
            with torch.no_grad():  # Any further columns of the teacher's only pad its vocabulary.
                target = logits(span)[:, : student.shape[1]].log_softmax(-1)
            divergence = generalized_jsd(student, target, settings.beta)
            kl = divergence if settings.beta == 1 else kl_divergence(student.detach(), target)
            self._add(tokens, {"teacher/kl": kl})
            return settings.coef * (divergence * weights[span]).sum()

        return loss

    def _add(self, tokens: Tokens, metrics: Mapping[str, Tensor]) -> None:
        if not tokens.filler:
            for name, values in metrics.items():
                self.sums[name] = values.detach().sum(dtype=torch.float32) + self.sums.get(name, 0)


def _one_row(flat: Tensor) -> Tensor:
    return flat[None]
