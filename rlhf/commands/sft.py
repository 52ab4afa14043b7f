"""`rlhf sft`: supervised fine-tuning."""

from collections.abc import Sequence

from rlhf.config.schema.stages import SftConfig
from rlhf.data.splits import EvalRows
from rlhf.runs.logs import Run
from rlhf.training.sft import SftTraining
from rlhf.training.trainer import drive
from rlhf.types import Callback


def sft(
    config: SftConfig, *, rows: object = None, eval_rows: EvalRows | None = None, callbacks: Sequence[Callback] = ()
) -> Run:
    """The keywords are the objects that `rlhf.sft` was given."""
    return drive(config, "sft", "sft", lambda runtime, _: SftTraining(config, runtime, rows, eval_rows), callbacks)
