"""Sorting runs into arms: runs of the same experiment, which differ in their seeds at most."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rlhf.runs.history import RunHistory

# Keys, and groups of keys, that change where a run is kept, what it records or how fast it goes, not what it learns.
HOUSEKEEPING = (
    "seed",
    "run",
    "log",
    "checkpoint",
    "compare",
    "eval.every",
    "model.fast_path",
    "model.compile",
    "rollout.cache_tokens",
    "rollout.cuda_graphs",
    "train.device",
    "train.max_time",
    "train.micro_batch_tokens",
    "train.sharding",
    "train.offload_frozen",
    "train.activation_checkpointing",
    "train.check_memory",
)
# A run from before these keys existed is the same experiment as one that leaves them at their defaults.
ADDED_KEYS = {"model.lora.dropout": "0.0", "rollout.min_p": "0.0", "train.betas": "[0.9, 0.999]", "train.eps": "1e-08"}
UNSET = "-"


@dataclass(frozen=True)
class Arm:
    label: str
    runs: list[RunHistory]

    @functools.cached_property
    def settings(self) -> dict[str, str]:
        """Runs that were given one label may still disagree; then all their values are listed."""
        experiments = [settings(run) for run in self.runs]
        keys = dict.fromkeys(key for experiment in experiments for key in experiment)
        return {key: " | ".join(dict.fromkeys(each.get(key, UNSET) for each in experiments)) for key in keys}


def _flatten(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            yield f"{prefix}{name}", text


def settings(run: RunHistory) -> dict[str, str]:
    """What defines a run's experiment, as text by dotted key."""
    housekeeping = tuple(f"{key}." for key in HOUSEKEEPING)
    config = {key: value for key, value in _flatten(run.config) if not f"{key}.".startswith(housekeeping)}
    groups = {key.rpartition(".")[0] for key in config}
    for key, default in ADDED_KEYS.items():
        if key.rpartition(".")[0] in groups:
            config.setdefault(key, default)
    return {"command": run.kind, **config}


def _labels(runs: Sequence[RunHistory]) -> list[str]:
    """Names each run by few keys that tell the experiments apart: `algo=ppo` changes many, but one says it all."""
    experiments = [settings(run) for run in runs]
    leading = ("command", "algo.name", "task", "model.name")
    labels: list[tuple[str, ...]] = [() for _ in runs]
    for key in dict.fromkeys([*leading, *(key for experiment in experiments for key in experiment)]):
        prefix = "" if key in leading else f"{key}="
        longer = [(*label, prefix + each.get(key, UNSET)) for label, each in zip(labels, experiments, strict=True)]
        if len(set(longer)) > len(set(labels)):
            labels = longer
    return [
        ", ".join(part for part in label if part != UNSET) or experiment.get("algo.name", experiment["command"])
        for label, experiment in zip(labels, experiments, strict=True)
    ]


def group_into_arms(runs: Sequence[RunHistory], labels: Sequence[str] | None = None) -> list[Arm]:
    """`labels` has one for each run, and runs that share one form an arm. Without it, their configs decide."""
    arms: dict[str, Arm] = {}
    for label, run in zip(labels or _labels(runs), runs, strict=True):
        arms.setdefault(label, Arm(label, [])).runs.append(run)
    return list(arms.values())
