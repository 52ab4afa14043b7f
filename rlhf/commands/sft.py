"""`rlhf sft`: supervised fine-tuning."""

from rlhf.config.supervised import SftConfig
from rlhf.runs.result import Run
from rlhf.training.driver import drive
from rlhf.training.sft import FineTuning


def sft(config: SftConfig) -> Run:
    return drive(config, "sft", "sft", lambda runtime, _: FineTuning(config, runtime))
