"""`rlhf export`: writes a checkpoint's model as a plain transformers folder."""

import logging
from contextlib import chdir
from pathlib import Path

from rlhf.errors import UserError
from rlhf.runs.checkpoint.store import read_checkpoint
from rlhf.runs.export.model import Dtype, write_model
from rlhf.runs.export.push import push, require_pushable
from rlhf.runs.paths import directory_of_checkpoint
from rlhf.runtime.hub import holding_commits

logger = logging.getLogger(__name__)


def export(
    source: Path,
    output: Path,
    *,
    dtype: Dtype | None,
    adapter: bool,
    repository: str | None = None,
    public: bool = False,
) -> None:
    """`source` is a checkpoint, or a run, whose newest checkpoint is taken. `repository` is on the hub."""
    if public and not repository:
        raise UserError("--public is about the hub, so it needs --push OWNER/NAME.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} already exists and is not empty. Choose another folder.")
    if repository:
        require_pushable(repository, public)
    weights, state = read_checkpoint(source)
    target = output.resolve()
    # The starting model may have a relative path, or have changed on the hub.
    with chdir(directory_of_checkpoint(source, state)), holding_commits(state.get("commits", {})):
        write_model(target, weights, state, dtype=dtype or "float32", adapter=adapter)
    logger.info("Wrote step %d to %s.", state["step"], output)
    if repository:
        push(output, repository, public, f"Add step {state['step']} of rlhf {state['kind']}")
