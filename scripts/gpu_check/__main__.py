"""Runs the checks, one row of a table each, and goes on past a failure."""

import argparse
import gc
import logging
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from accelerate.utils import patch_environment

from rlhf.tracking.console import stderr_console
from scripts.gpu_check.agreement import agreement
from scripts.gpu_check.peer import trl_default, trl_tuned
from scripts.gpu_check.speed import WORKLOADS, limits, speed
from scripts.gpu_check.training import learning, offloading, resuming
from scripts.gpu_check.workshop import Failure, Workshop, require

COMPILED = {"model.compile": True}
CHECKS: dict[str, Callable[[Workshop], str]] = {
    "qwen": partial(agreement, shape="0.5B", compiles=True),
    **{shape: partial(agreement, shape=shape) for shape in ("gemma3", "gemma4", "gpt2", "hybrid", "moe")},
    **{algo: partial(learning, algo=algo) for algo in ("grpo", "rloo", "ppo", "reinforce_pp")},
    "lora": partial(learning, settings={"model.lora.rank": 16}),
    **{name: partial(learning, settings={"train.precision": name}) for name in ("fp16", "fp32")},
    "compile": partial(learning, algo="ppo", settings=COMPILED | {"train.activation_checkpointing": True}),
    "offload": offloading,
    "resume": resuming,
    "limits": limits,
    **{name: partial(speed, name=name) for name in WORKLOADS},
    "trl": trl_default,
    "trl-tuned": trl_tuned,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu_check", description="Checks the GPU path.")
    parser.add_argument("names", nargs="*", metavar="CHECK", help=f"any of {', '.join(CHECKS)} (default: all)")
    parser.add_argument("--tiny", action="store_true", help="run the same code with tiny shapes on the CPU")
    args = parser.parse_args(arguments)
    if unknown := [name for name in args.names if name not in CHECKS]:
        parser.error(f"there is no check {unknown[0]!r}. There are {', '.join(CHECKS)}.")
    if not args.tiny and not torch.cuda.is_available():
        print(f"Nothing was checked: torch {torch.__version__} finds no CUDA GPU. --tiny tries the checks on the CPU.")
        return 2
    device = "the CPU with tiny shapes, which says nothing about a GPU" if args.tiny else torch.cuda.get_device_name()
    print(f"torch {torch.__version__} and transformers {transformers.__version__}, on {device}", flush=True)
    print("\n| check | verdict | s | figures |\n|---|---|---|---|")
    with TemporaryDirectory() as folder, patch_environment(accelerate_use_cpu=str(args.tiny)):
        return _run_all(args.names or list(CHECKS), Workshop(Path(folder), args.tiny))


def _run_all(names: list[str], shop: Workshop) -> int:
    failed = []
    for index, name in enumerate(names, start=1):
        if not _passes(name, shop):
            failed.append(name)
            if names[index:] and not shop.tiny and not _gpu_works():
                print("That left CUDA unusable, so a new process runs the rest.", flush=True)
                subprocess.run([sys.executable, "-m", "scripts.gpu_check", *names[index:]], check=False)
                print(f"Failed before that: {' '.join(failed)}")
                return 1
        gc.collect()
    print(f"Failed: {' '.join(failed)}" if failed else f"All {len(names)} passed.")
    return 1 if failed else 0


def _passes(name: str, shop: Workshop) -> bool:
    """A fallback is only a warning to a user's run. Here it is a failure."""
    start, fallbacks = time.perf_counter(), BufferingHandler(capacity=1000)
    fallbacks.setLevel(logging.WARNING)
    loggers = [logging.getLogger(f"rlhf.{package}") for package in ("models", "sampling")]
    for logger in loggers:
        logger.addHandler(fallbacks)
    try:
        with stderr_console().capture():  # The runs' own progress would bury the verdicts.
            figures = CHECKS[name](shop)
        passed, report = True, require({"no fallback": not fallbacks.buffer}, figures)
    except Failure as failure:
        passed, report = False, str(failure)
    except Exception:
        passed, report = False, traceback.format_exc()
    finally:
        for logger in loggers:
            logger.removeHandler(fallbacks)
    first, *details = [*report.splitlines(), *(record.getMessage() for record in fallbacks.buffer)]
    print(f"| {name} | {'ok' if passed else 'FAIL'} | {time.perf_counter() - start:.0f} | {first} |", flush=True)
    if details:
        print("\n".join(f"    {line}" for line in details), flush=True)
    return passed


def _gpu_works() -> bool:
    try:
        return bool(torch.ones(1, device="cuda").item())
    except RuntimeError:
        return False


if __name__ == "__main__":
    sys.exit(main())
