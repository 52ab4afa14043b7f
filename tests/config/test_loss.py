import pytest

from rlhf.config.loss import LossConfig
from rlhf.config.presets import load_presets
from rlhf.errors import UserError


@pytest.mark.parametrize(
    ("config", "is_unread"),
    [
        (LossConfig("cispo", clip_high=5), True),
        (LossConfig(dppo_delta=0.1), True),
        (LossConfig("cispo", cispo_cap=2), False),
        (LossConfig(path="own:loss", cispo_cap=2), False),
    ],
)
def test_a_setting_of_another_loss_is_pointed_out(config, is_unread, caplog):
    config.check()
    assert ("has no effect" in caplog.text) == is_unread


def test_dpo_as_an_algo_leads_to_its_command_and_not_to_gdpo():
    with pytest.raises(UserError, match=r"`rlhf dpo dpo\.loss=sigmoid`"):
        load_presets("dpo", None, None)
