"""Keeps a finished run's weights when its model cannot be written."""

import tempfile
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from rlhf.runs.checkpoint import save_weights
from rlhf.runs.folder import RunFolder
from rlhf.runs.manifest import CheckpointState


def rescue(folder: RunFolder, weights: Mapping[str, Tensor], state: CheckpointState) -> str:
    """Tries places that may be on other disks. Returns what to tell the user."""
    places = [folder.path, Path.home(), Path(tempfile.gettempdir())]
    for place in places:
        target = place / f"rlhf-rescued-{uuid.uuid4().hex[:8]}"
        with suppress(OSError, SafetensorError):
            save_weights(target, weights, {**state, "directory": str(Path.cwd())})
            return f"The trained weights are safe in {target}. `rlhf export {target} OUTPUT` makes the model from them."
    return f"The trained weights could not be kept in any of {', '.join(map(str, places))} either."
