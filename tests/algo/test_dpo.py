"""Worked values of the losses of `rlhf dpo`, through the object that a run uses."""

import pytest
import torch

from rlhf.algo.dpo import reference_point
from rlhf.config.schema.algo import DpoLossConfig
from rlhf.training.dpo.loss import PreferenceLoss


def pair_loss(logprobs, **settings):
    """The chosen answer has 2 tokens and the rejected one 4. The reference gives both a log-probability of -4."""
    reference, lengths, chosen = torch.tensor([-4.0, -4.0]), torch.tensor([2, 4]), torch.tensor([True, False])
    return PreferenceLoss(DpoLossConfig(**settings), reference, lengths, chosen, 0, 2, chosen_tokens=2)(logprobs)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 0.5981),
        ({"label_smoothing": 0.1}, 0.6181),
        ({"loss": "robust", "label_smoothing": 0.1}, 0.5731),
        ({"length_normalize": True}, 0.6564),
        ({"loss": "ipo"}, 18.0625),
        ({"loss": "ipo", "length_normalize": False}, 9),
        ({"sft_coef": 1}, 2.0981),
    ],
)
def test_a_pair_with_log_ratios_of_one_and_minus_one(settings, expected):
    assert pair_loss(torch.tensor([-3.0, -5.0]), **settings).item() == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize(("desirable", "expected"), [(True, 0.4626), (False, 0.5374)])
def test_kto_at_a_log_ratio_of_two_and_a_reference_point_of_a_half(desirable, expected):
    def loss(**weights):
        settings, answer = DpoLossConfig("kto", **weights), (torch.tensor([-5.0]), torch.tensor([3]))
        return PreferenceLoss(settings, *answer, torch.tensor([desirable]), 0.5, 1, 0)(torch.tensor([-3.0])).item()

    assert loss() == pytest.approx(expected, abs=5e-5)
    assert loss(desirable_weight=2, undesirable_weight=3) == pytest.approx(loss() * (2 if desirable else 3))


def test_the_reference_point_is_a_mean_that_is_never_negative():
    assert reference_point(torch.tensor([2.0, -1.0])) == 0.5
    assert reference_point(torch.tensor([-2.0, 1.0])) == 0


@pytest.mark.parametrize("loss", ["sigmoid", "robust", "ipo", "kto"])
@pytest.mark.parametrize("gap", [-5000.0, 5000.0])
def test_a_huge_margin_has_a_finite_loss_and_gradient(loss, gap):
    logprobs = torch.tensor([gap - 6000, -6000], requires_grad=True)
    value = pair_loss(logprobs, loss=loss, label_smoothing=0.1)
    value.backward()
    assert value.isfinite() and logprobs.grad.isfinite().all()
