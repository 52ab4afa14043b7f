"""Keeps a run's weights when its checkpoint or its model cannot be written."""

import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

from rlhf.errors import TrainingError
from rlhf.runs.checkpoint import save_weights
from rlhf.runs.folder import RunFolder
from rlhf.runs.manifest import CheckpointState
from rlhf.runtime.learner import Learner
from rlhf.runtime.processes import Processes


def rescue(folder: RunFolder, learner: Learner, state: CheckpointState, processes: Processes) -> str:
    """Tries places that may be on other disks. Every process must call this. Returns what to tell the user."""
    places = processes.on_main(lambda: [folder.path, Path.home(), Path(tempfile.gettempdir())])
    name = processes.broadcast(f"rlhf-rescued-{uuid.uuid4().hex[:8]}")
    for place in places:
        target = place / name
        with suppress(TrainingError):
            save_weights(target, learner, {**state, "directory": str(Path.cwd())}, processes)
            return f"The trained weights are safe in {target}. `rlhf export {target} OUTPUT` makes the model from them."
    return f"The trained weights could not be kept in any of {', '.join(map(str, places))} either."
