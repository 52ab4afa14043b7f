"""The loss and the metrics of one batch of `rlhf dpo`, from its answers' log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlhf.algo.dpo import ipo_loss, kto_loss, kto_margins, pair_margins, robust_loss, sft_loss, sigmoid_loss
from rlhf.config.schema.algo import DpoLossConfig
from rlhf.data.preferences import Preference
from rlhf.evaluation.preferences import wins
from rlhf.kernels.transfer import to_device
from rlhf.training.dpo.logprobs import answers_of
from rlhf.types import Record

TIE = 1e-3
"""A smaller difference of whole answers' log-probabilities is float32's rounding, as before the first update."""


@dataclass(frozen=True)
class PreferenceLoss:
    """Its tensors have a value for each answer, row after row. Its counts are those of the whole batch."""

    settings: DpoLossConfig
    reference: Tensor
    lengths: Tensor
    chosen: Tensor
    reference_point: float
    answers: int
    chosen_tokens: int

    @classmethod
    def of(
        cls, rows: Sequence[Preference], settings: DpoLossConfig, reference: Tensor, reference_point: float
    ) -> "PreferenceLoss":
        answers = answers_of(rows)
        lengths = torch.tensor([answer.length for answer in answers])
        chosen = torch.tensor([answer.is_chosen for answer in answers])
        return cls(settings, reference, lengths, chosen, reference_point, len(answers), int(lengths[chosen].sum()))

    def part(self, places: list[int], device: torch.device) -> "PreferenceLoss":
        """The share of the loss that these answers have. They are whole rows."""
        reference, lengths, chosen = (
            to_device(values[places], device) for values in (self.reference, self.lengths, self.chosen)
        )
        return replace(self, reference=reference, lengths=lengths, chosen=chosen)

    def __call__(self, logprobs: Tensor) -> Tensor:
        settings, log_ratios = self.settings, logprobs - self.reference
        if settings.loss == "kto":
            margins = kto_margins(log_ratios, self.chosen, self.reference_point)
            weights = settings.desirable_weight, settings.undesirable_weight
            loss = kto_loss(margins, self.chosen, settings.beta, *weights).sum() / self.answers
        else:
            loss = self._pair_losses(log_ratios).sum() / (self.answers // 2)
        return loss + settings.sft_coef * sft_loss(logprobs, self.chosen, self.chosen_tokens)

    def _pair_losses(self, log_ratios: Tensor) -> Tensor:
        settings = self.settings
        margins = pair_margins(log_ratios.view(-1, 2), self.lengths.view(-1, 2), settings.is_per_token)
        if settings.loss == "ipo":
            return ipo_loss(margins, settings.beta)
        loss = robust_loss if settings.loss == "robust" else sigmoid_loss
        return loss(margins, settings.beta, settings.label_smoothing)

    def rewards(self, logprobs: Tensor) -> Tensor:
        """What the loss ranks answers by."""
        return self.settings.beta * self._scaled(logprobs - self.reference)

    def wins(self, logprobs: Tensor, rows: Sequence[Preference]) -> Tensor:
        """For each row: whether the chosen answer leads, or a single one is on its side of the reference point."""
        log_ratios = logprobs - self.reference
        log_ratios = log_ratios.where(log_ratios.abs() > TIE, 0)
        point = self.reference_point if self.reference_point > TIE else 0
        sides = kto_margins(self._scaled(log_ratios), self.chosen, point)
        by_row = sides.split([len(row.answers) for row in rows])
        return wins(torch.stack([one.sum() for one in by_row]))  # In a pair's sum, the reference point cancels.

    def _scaled(self, log_ratios: Tensor) -> Tensor:
        return log_ratios / self.lengths if self.settings.is_per_token else log_ratios

    def metrics(self, logprobs: Tensor, rows: Sequence[Preference]) -> Record:
        """Without their prefix. KTO's batch may have answers of one kind only, and then no margin."""
        rewards = self.rewards(logprobs)
        chosen, rejected = (rewards[side].mean().item() if side.any() else None for side in (self.chosen, ~self.chosen))
        metrics = {
            "loss": self(logprobs).item(),
            "accuracy": self.wins(logprobs, rows).mean().item(),
            "margin": None if chosen is None or rejected is None else chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        return metrics | {"reference_point": self.reference_point} if self.settings.loss == "kto" else metrics
