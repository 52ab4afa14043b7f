"""`rlhf rm`: trains a reward model on preference pairs."""

from rlhf.config.supervised import RmConfig
from rlhf.runs.result import Run
from rlhf.training.driver import drive
from rlhf.training.reward_model import PreferenceTraining


def rm(config: RmConfig) -> Run:
    return drive(config, "rm", "rm", lambda runtime, _: PreferenceTraining(config, runtime))
