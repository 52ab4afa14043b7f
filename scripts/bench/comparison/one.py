"""Does the job that is pickled in the current folder, and writes its result beside it.

A result has `seconds` if a step was timed, and `began`, the moment when its first step did. Otherwise the whole
command counts, up to the moment `ended`. `tokens` are those read and written, or those trained on.
"""

import importlib
import json
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scripts.bench.comparison.cases import Job, Result

JOB, RESULT = "job.pickle", "result.json"
MODULES = {"rlhf": "ours", "trl": "peer_training"}


def run(job: Job) -> Result:
    """A side imports only its own libraries, since that is part of its time."""
    module = MODULES.get(job.side.program, "peer_inference")
    return importlib.import_module(f"{__package__}.{module}").run(job)


def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    """Adds the time of each call to `seconds`."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return result

    return wrapper


if __name__ == "__main__":
    result = run(pickle.loads(Path(JOB).read_bytes()))
    Path(RESULT).write_text(json.dumps(result))
