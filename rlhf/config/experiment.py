"""Which changes to a config would make its run another experiment."""

import json
import pkgutil
from fnmatch import fnmatchcase
from typing import Any

from rlhf.config.build import build, to_dict
from rlhf.config.keys import dotted
from rlhf.errors import UserError

CONFIG_CLASSES = {
    "train": "rlhf.config.schema:TrainConfig",
    "sft": "rlhf.config.supervised:SftConfig",
    "rm": "rlhf.config.supervised:RmConfig",
}
# How long a run goes on, how it uses the hardware and what it records. None of these changes what a step computes.
FREE_KEYS = (
    *("train.steps", "train.max_time", "train.micro_batch_tokens", "train.sharding", "train.offload_frozen"),
    *("train.activation_checkpointing", "train.check_memory", "model.fast_path", "model.compile"),
    *("train.device", "rollout.cache_tokens", "rollout.cuda_graphs", "eval.*", "checkpoint.*", "log.*", "run.*"),
)
FREE_SOURCE_KEYS = ("timeout", "in_process", "concurrency", "retries")


def differences(stored: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """One line for each key that makes `given` another experiment than the run's own config."""
    cls = _class_of(given)
    # Built again, an earlier release's config gains the keys that were added since, at their defaults.
    changes = changed_keys(to_dict(build(cls, stored)), to_dict(build(cls, given)))
    return [f"{key}: {_show(old)} in the run, {_show(new)} now" for key, (old, new) in changes.items()]


def changed_keys(first: dict[str, Any], second: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Both values of each key that differs and matters. A source that only one config has counts once."""
    sources = [list(values.get("reward", {})) for values in (first, second)]
    unshared = tuple(f"reward.{name}." for name in set(sources[0]) ^ set(sources[1]))
    old, new = dotted(first), dotted(second)
    changes = {
        key: (old.get(key), new.get(key))
        for key in old | new
        if (old.get(key, {}) != new.get(key, {})) and not key.startswith(unshared) and not _is_free(key)
    }
    return changes | ({"reward": (sources[0], sources[1])} if unshared else {})


def _class_of(values: dict[str, Any]) -> type:
    errors = []
    for name in CONFIG_CLASSES.values():
        try:
            return type(build(pkgutil.resolve_name(name), values))
        except UserError as error:
            errors.append(error)
    raise errors[0]


def _is_free(key: str) -> bool:
    group, *rest = key.split(".")
    if group == "reward":
        return len(rest) == 2 and rest[1] in FREE_SOURCE_KEYS
    return any(fnmatchcase(key, pattern) for pattern in FREE_KEYS)


def _show(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
