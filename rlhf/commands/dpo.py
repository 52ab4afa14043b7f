"""`rlhf dpo`: trains a policy on preferences directly."""

from collections.abc import Sequence

from rlhf.config.schema.stages import DpoConfig
from rlhf.data.splits import EvalRows
from rlhf.runs.logs import Run
from rlhf.training.dpo.training import DpoTraining
from rlhf.training.trainer import drive
from rlhf.types import Callback


def dpo(
    config: DpoConfig, *, rows: object = None, eval_rows: EvalRows | None = None, callbacks: Sequence[Callback] = ()
) -> Run:
    """The keywords are the objects that `rlhf.dpo` was given."""
    return drive(config, "dpo", "dpo", lambda runtime, _: DpoTraining(config, runtime, rows, eval_rows), callbacks)
