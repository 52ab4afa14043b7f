import pytest
import torch

from rlhf.algo.correction import correct
from rlhf.config.schema.algo import CorrectionConfig
from rlhf.config.schema.stages import TrainConfig
from rlhf.config.validation import build
from rlhf.errors import UserError
from tests.algo.batches import assert_near

SAMPLER = torch.full((1, 4), -3.0)
OLD = SAMPLER + torch.tensor([[0.4, 1.5, 6, 99]]).log()
MASK = torch.tensor([[True, True, True, False]])


@pytest.mark.parametrize(
    ("settings", "weights", "corrected", "effective"),
    [
        (CorrectionConfig("truncate"), [0.4, 1.5, 2], 1 / 3, 3.9**2 / 6.41 / 3),
        (CorrectionConfig("truncate", low=0.5, high=None), [0.5, 1.5, 6], 1 / 3, 8**2 / 38.5 / 3),
        (CorrectionConfig("mask", low=0.5, high=5), [0, 1.5, 0], 2 / 3, 1 / 3),
        (CorrectionConfig("truncate", "sequence", high=5), [3.6] * 3, 0, 1),
        (CorrectionConfig("truncate", "sequence", high=3), [3] * 3, 1, 1),
        (CorrectionConfig("mask", "sequence", high=3), [0] * 3, 1, 0),
    ],
)
def test_worked_weights(settings, weights, corrected, effective):
    correction = correct(OLD, SAMPLER, MASK, settings)
    assert_near(correction.weights[MASK], weights, 1e-5)
    expected = {"policy/corrected_fraction": corrected, "policy/effective_samples": effective}
    assert correction.metrics(MASK) == pytest.approx(expected, abs=1e-5)


def test_an_enormous_log_ratio_gives_a_finite_weight():
    assert correct(SAMPLER, SAMPLER - 199, MASK, CorrectionConfig("truncate", high=None)).weights.isfinite().all()


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ({}, None),
        ({"rollout": {"lag": 1}}, "truncate"),
        ({"rollout": {"engine": "vllm"}}, "truncate"),
        ({"algo": {"recompute_logprobs": True}}, "truncate"),
        ({"algo": {"correction": {"kind": "mask"}}}, "mask"),
        ({"algo": {"correction": {"kind": "none"}}, "rollout": {"lag": 1}}, None),
    ],
)
def test_auto_corrects_only_where_the_sampler_may_differ(values, kind):
    assert getattr(build(TrainConfig, values).correction(is_exact=True), "kind", None) == kind


def test_auto_corrects_a_run_that_does_not_multiply_in_float32():
    assert TrainConfig().correction(is_exact=False).kind == "truncate"


def test_crossed_bounds_are_refused():
    with pytest.raises(UserError, match=r"low=3.* is above"):
        CorrectionConfig(low=3).check()
