"""Sorting runs into arms: runs of the same experiment, which differ in their seeds at most."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rlhf.config.diff import is_marked
from rlhf.config.schema.fields import BOOKKEEPING, SPEED
from rlhf.config.schema.stages import STAGE_CONFIGS
from rlhf.config.secrets import hide
from rlhf.config.validation import build, to_dict
from rlhf.errors import UserError
from rlhf.runs.logs import RunHistory
from rlhf.types import Record

LEADING_KEYS = ("command", "algo.name", "task", "model.name")
"""A label tries these first, and gives their values without their names."""
UNSET = "-"


@dataclass(frozen=True)
class Arm:
    label: str
    runs: list[RunHistory]

    @functools.cached_property
    def settings(self) -> dict[str, str]:
        """Runs that were given one label may still disagree; then all their values are listed."""
        experiments = [settings(run) for run in self.runs]
        merged = {}
        for key in _all_keys(experiments):
            distinct_values = dict.fromkeys(experiment.get(key, UNSET) for experiment in experiments)
            merged[key] = " | ".join(distinct_values)
        return merged


def all_runs(arms: Sequence[Arm]) -> list[RunHistory]:
    return [run for arm in arms for run in arm.runs]


def _all_keys(experiments: Sequence[dict[str, str]]) -> list[str]:
    return list(dict.fromkeys(key for experiment in experiments for key in experiment))


def _flatten(config: Record, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            yield f"{prefix}{name}", text


def settings(run: RunHistory) -> dict[str, str]:
    """What defines a run's experiment, as text by dotted key."""
    config = dict(_flatten(hide(_with_added_keys(run))))
    kept = {key: value for key, value in config.items() if key != "seed" and not is_marked(key, SPEED | BOOKKEEPING)}
    return {"command": run.kind, **kept}


def _with_added_keys(run: RunHistory) -> Record:
    """A run from before a key existed is the same experiment as one that leaves the key at its default."""
    if not run.config:
        return {}
    try:
        return to_dict(build(STAGE_CONFIGS[run.kind], run.config))
    except UserError:  # A later release's config, or an edited one, is shown as it stands.
        return run.config


def _labels(runs: Sequence[RunHistory]) -> list[str]:
    """Names each run by few keys that tell the experiments apart: `algo=ppo` changes many, but one says it all."""
    experiments = [settings(run) for run in runs]
    labels: list[tuple[str, ...]] = [() for _ in runs]
    for key in dict.fromkeys([*LEADING_KEYS, *_all_keys(experiments)]):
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
