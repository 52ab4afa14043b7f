"""A run's copies of the user's reward and estimator files, which decide what it learns as much as its config does."""

import logging
from collections.abc import Mapping
from pathlib import Path

from rlhf.runs.folder import RunFolder, by_step, step_name

logger = logging.getLogger(__name__)


def keep_code(folder: RunFolder, files: Mapping[str, Path], steps_done: int) -> None:
    """`files` is by config key. A copy is named for the first step that runs with it."""
    for key, file in files.items():
        own = folder.code / key
        copies = by_step(own, ".py")
        for step in [step for step in copies if step > steps_done]:  # Those steps will be taken again.
            copies.pop(step).unlink()

        source = file.read_bytes()
        previous = copies[max(copies)] if copies else None
        if previous and previous.read_bytes() == source:
            continue
        if previous:
            logger.warning(
                "%s: %s has changed since step %d, and the run goes on with it as it is now. The earlier one is %s.",
                key,
                file,
                steps_done,
                previous,
            )
        own.mkdir(parents=True, exist_ok=True)
        (own / f"{step_name(steps_done + 1)}.py").write_bytes(source)
