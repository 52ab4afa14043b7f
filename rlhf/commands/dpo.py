"""`rlhf dpo`: trains a policy on preferences directly."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rlhf.config.dpo import DpoConfig
from rlhf.config.schema import RunConfig
from rlhf.data.splits import EvalRows
from rlhf.runs.folder import RunFolder, make_dated_folder
from rlhf.runs.result import Run
from rlhf.runtime.device import require_device
from rlhf.runtime.processes import Processes
from rlhf.training.dpo import DirectTraining
from rlhf.training.driver import drive
from rlhf.types import Callback


def dpo(
    config: DpoConfig, *, rows: object = None, eval_rows: EvalRows | None = None, callbacks: Sequence[Callback] = ()
) -> Run:
    """The keywords are the objects that `rlhf.dpo` was given."""
    require_device(config.train.device)
    # The objective keeps a file in the run's folder, so that is chosen here and not left to the driver.
    path = config.run.dir or str(Processes(config.train.device).on_main(lambda: make_dated_folder("dpo")))
    config = replace(config, run=RunConfig(path))
    reference_file = RunFolder(Path(path).expanduser()).reference_file
    return drive(
        config,
        "dpo",
        "dpo",
        lambda runtime, _: DirectTraining(config, runtime, reference_file, rows, eval_rows),
        callbacks,
    )
