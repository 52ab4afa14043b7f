"""Sorting runs into arms: runs of the same experiment, which differ in their seeds at most."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from rlhf.config.diff import is_marked
from rlhf.config.schema.fields import BOOKKEEPING, SPEED
from rlhf.config.schema.keys import dotted
from rlhf.config.schema.stages import STAGE_CONFIGS
from rlhf.config.secrets import hide
from rlhf.config.validation import build, to_dict
from rlhf.errors import UserError
from rlhf.runs.logs import RunHistory
from rlhf.runs.records import to_json

LEADING_KEYS = ("command", "algo.name", "task", "model.name")
"""A label tries these first, and gives their values without their names."""
UNSET = "-"


class Arm(NamedTuple):
    label: str
    runs: list[RunHistory]


def settings(run: RunHistory) -> dict[str, str]:
    """What defines a run's experiment, as text by dotted key."""
    config = run.config
    # A run from before a key existed is the same experiment as one that leaves the key at its default.
    with suppress(UserError):  # A later release's config, or an edited one, is shown as it stands.
        config = config and to_dict(build(STAGE_CONFIGS[run.kind], config))
    texts: dict[str, str] = {"command": run.kind}
    for key, value in dotted(hide(config)).items():
        if key != "seed" and value != {} and not is_marked(key, SPEED | BOOKKEEPING):
            texts[key] = value if isinstance(value, str) else to_json(value)
    return texts


def _labels(runs: Sequence[RunHistory]) -> list[str]:
    """Names each run by few keys that tell the experiments apart: `algo=ppo` changes many, but one says it all."""
    experiments = [settings(run) for run in runs]
    labels: list[tuple[str, ...]] = [() for _ in runs]
    for key in dict.fromkeys([*LEADING_KEYS, *chain(*experiments)]):
        prefix = "" if key in LEADING_KEYS else f"{key}="
        parts = [prefix + experiment.get(key, UNSET) for experiment in experiments]
        longer = [(*label, part) for label, part in zip(labels, parts, strict=True)]
        if len(set(longer)) > len(set(labels)):  # This key tells more of them apart.
            labels = longer

    names = []
    for label, experiment in zip(labels, experiments, strict=True):
        name = ", ".join(part for part in label if part != UNSET)
        names.append(name or experiment.get("algo.name", experiment["command"]))
    return names


def group_into_arms(runs: Sequence[RunHistory], labels: Sequence[str] | None = None) -> list[Arm]:
    """`labels` has one for each run, and runs that share one form an arm. Without it, their configs decide."""
    arms: dict[str, Arm] = {}
    for label, run in zip(labels or _labels(runs), runs, strict=True):
        arms.setdefault(label, Arm(label, [])).runs.append(run)
    return list(arms.values())
