import pytest
import torch

from rlhf.runtime import precision
from rlhf.runtime.precision import add_dither, remove_dither, rounded
from rlhf.sampling.weights import effect_share

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def weights(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_a_change_of_a_fiftieth_of_a_gap_arrives(dtype):
    start = weights(1000, 1000).to(dtype).float()
    change = start * start.roll(1).sign() * torch.finfo(dtype).eps / 50
    assert effect_share((start + change).to(dtype) - start, change) == 0
    assert effect_share(rounded(start + change, dtype) - start, change) == pytest.approx(1, abs=0.03)


def test_a_weight_goes_to_one_of_its_two_neighbours_and_stays_if_it_is_one(dtype):
    wide = weights(300, 700)
    narrow = wide.to(dtype)
    assert torch.equal(rounded(narrow.float(), dtype), narrow)
    other_neighbour = narrow.nextafter(torch.where(wide > narrow, torch.inf, -torch.inf).to(dtype))
    assert ((rounded(wide, dtype) == narrow) | (rounded(wide, dtype) == other_neighbour)).all()


def test_dither_comes_off_exactly_and_spares_zero_and_infinity(dtype):
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-42]).repeat(50)
    for original in (weights(300, 700), weights(30, 70).T, special, torch.ones(()), torch.ones(0, 3)):
        weight = add_dither(original.clone(), dtype)
        assert torch.equal(weight.isfinite(), original.isfinite()) and torch.equal(weight == 0, original == 0)
        remove_dither(weight, dtype)
        assert torch.equal(weight.view(torch.int32), original.view(torch.int32))


def test_the_noise_depends_only_on_a_weights_place(dtype, monkeypatch):
    wide = weights(300, 700)
    expected = rounded(wide, dtype)
    assert torch.equal(add_dither(wide.T.contiguous().T, dtype).to(dtype), expected)
    monkeypatch.setattr(precision, "PERIODS_AT_ONCE", 1)
    assert torch.equal(rounded(wide, dtype), expected)
