"""The process of one check."""

import faulthandler
import json
import logging
import pkgutil
import signal
import sys
import traceback
from pathlib import Path

import rlhf
from rlhf.tracking.console import show_notes
from scripts.gpu_check.harness.context import CheckContext

SHOW_STACKS = signal.SIGUSR2


class _Listener(logging.Handler):
    """A fallback is only a warning to a user's run. Here it is a failure."""

    def __init__(self, check: CheckContext) -> None:
        super().__init__()
        self.check = check

    def emit(self, record: logging.LogRecord) -> None:
        is_about_learning = record.name == "rlhf.tracking.diagnostics"  # Random models give cause for many of those.
        is_warning = record.levelno >= logging.WARNING and not is_about_learning
        (self.check.warnings if is_warning else self.check.messages).append(record.getMessage())


def main(job: dict) -> None:
    faulthandler.enable()
    faulthandler.register(SHOW_STACKS)
    rlhf.tune_process()
    show_notes()
    check = CheckContext(Path(job["folder"]), Path(job["output"]), job["tiny"])
    logging.getLogger("rlhf").addHandler(_Listener(check))
    try:
        pkgutil.resolve_name(job["function"])(check, **job["arguments"])
    except Exception as error:
        traceback.print_exc()
        check.fail(f"{type(error).__name__}: {str(error)[:300]}")
    for warning in dict.fromkeys(check.warnings):
        check.fail(f"The trainer said: {warning}")
    check.save()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
