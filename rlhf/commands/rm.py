"""`rlhf rm`: trains a reward model on preference pairs."""

from collections.abc import Sequence

from rlhf.config.schema.stages import RmConfig
from rlhf.data.splits import EvalRows
from rlhf.runs.logs import Run
from rlhf.training.reward_model import RewardModelTraining
from rlhf.training.trainer import drive
from rlhf.types import Callback


def rm(
    config: RmConfig, *, rows: object = None, eval_rows: EvalRows | None = None, callbacks: Sequence[Callback] = ()
) -> Run:
    """The keywords are the objects that `rlhf.rm` was given."""
    return drive(
        config, "rm", "rm", lambda runtime, _: RewardModelTraining(config, runtime, rows, eval_rows), callbacks
    )
