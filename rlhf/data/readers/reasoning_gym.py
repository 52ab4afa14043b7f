"""Problems that the reasoning-gym library generates, named `reasoning_gym:NAME` or `reasoning_gym:NAME:key=value`."""

import contextlib
import difflib
import logging
import os
import pickle
import random
import subprocess
import sys

import numpy as np
import yaml

from rlhf.errors import UserError
from rlhf.types import Record, Row
from rlhf.workers.user_code import import_extra

logger = logging.getLogger(__name__)

PREFIX = "reasoning_gym:"
COLUMN = "reasoning_gym"
"""Holds all that `reward=reasoning_gym` needs to score a row."""
INSTRUCTION = "Put your final answer between <answer> and </answer>."
TRAINING_SIZE, HELD_OUT_SIZE = 1024, 256
HELD_OUT_OFFSET = 2**30
"""Problem i has the seed `seed + i`, so sets whose seeds are close would overlap."""


def generate(key: str, source: str) -> list[Row]:
    """Several sets depend on the order of Python's sets, and so differ between processes unless hashing is fixed."""
    logger.info("Generating %s for %s.", source, key)
    command = [sys.executable, "-W", "ignore", "-m", __name__, key, source]
    variables = os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, stdout=subprocess.PIPE, env=variables)
    if done.returncode:
        raise UserError(f"{key}: generating {source} failed with exit status {done.returncode}.")
    result = pickle.loads(done.stdout)
    if isinstance(result, UserError):
        raise result
    return result


def _rows(key: str, source: str) -> list[Row]:
    library = import_extra("reasoning_gym", f"{key}={source}", "pip install '.[reasoning-gym]'")
    name, *settings = source.removeprefix(PREFIX).split(":")
    known = library.factory.DATASETS
    if name not in known:
        nearest = ", ".join(difflib.get_close_matches(name, known, cutoff=0))
        raise UserError(f"{key}: reasoning-gym has no set {name!r}. The nearest are: {nearest}.")
    is_held_out = key == "data.eval"
    try:
        options = {"size": HELD_OUT_SIZE if is_held_out else TRAINING_SIZE, "seed": 0}
        for option, _, value in (setting.partition("=") for setting in settings):
            options[option] = yaml.safe_load(value)
        options["seed"] += HELD_OUT_OFFSET if is_held_out else 0
        random.seed(options["seed"])  # A few sets draw from the global generators.
        np.random.seed(options["seed"])
        entries = list(library.create_dataset(name, **options))
    except Exception as error:
        names = ", ".join(known[name][1].__dataclass_fields__)
        raise UserError(
            f"{key}: generating {source} failed with {type(error).__name__}: {error}. "
            f"Settings follow the name, as in {PREFIX}{name}:size=100. It has: {names}."
        ) from None
    return [_row(name, options, entry) for entry in entries]


def _row(name: str, options: Record, entry: Record) -> Row:
    answer = {} if entry["answer"] is None else {"answer": entry["answer"]}
    problem = {"name": name, "options": options, "entry": entry}
    return {"prompt": f"{entry['question'].rstrip()}\n\n{INSTRUCTION}", **answer, COLUMN: problem}


if __name__ == "__main__":
    outcome: list[Row] | UserError
    with contextlib.redirect_stdout(sys.stderr):  # Some sets print.
        try:
            outcome = _rows(*sys.argv[1:])
        except UserError as error:
            outcome = error
    pickle.dump(outcome, sys.stdout.buffer)
