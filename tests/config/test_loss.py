import pytest

from rlhf.config.presets import load_presets
from rlhf.config.schema.algo import LossConfig
from rlhf.errors import UserError


@pytest.mark.parametrize(
    ("config", "delta"),
    [
        (LossConfig("dppo"), 0.15),
        (LossConfig("dppo", dppo_divergence="kl"), 0.05),
        (LossConfig("dppo", dppo_divergence="kl", dppo_delta=0.3), 0.3),
        (LossConfig(path="own:loss"), 0.15),
    ],
)
def test_dppos_bound_suits_its_divergence(config, delta):
    config.resolve()
    assert config.dppo_delta == delta


def test_dpo_as_an_algo_leads_to_its_command_and_not_to_gdpo():
    with pytest.raises(UserError, match=r"`rlhf dpo dpo\.loss=sigmoid`"):
        load_presets("dpo", None, None)
