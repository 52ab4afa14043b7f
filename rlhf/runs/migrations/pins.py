"""A run's pins: keys in which its config differs from its command, so that the same command can still go on with it.

A command may give a default that has changed since the run began.
"""

import copy
import json
import logging
from typing import Any

from rlhf.config.schema.keys import dotted
from rlhf.types import Record

logger = logging.getLogger(__name__)

Pins = Record
"""By dotted key, the value that the command gives. The value that holds is in the stored config."""
NEVER_PINNED = ("log.wandb.samples",)
"""A command that does not ask for an upload gets none."""


def pinned_values(pins: Pins, stored: Record, given: Record) -> Record:
    """By dotted key, the values of the `stored` config that take the place of those in the `given` one."""
    old, new = dotted(stored), dotted(given)
    shared = [key for key in pins if key in old and key in new and key not in NEVER_PINNED]
    return {key: old[key] for key in shared if new[key] == pins[key] != old[key]}


def pins_in_force(pins: Pins, stored: Record, given: Record) -> Pins:
    """Those that are left when a run goes on with the `given` config."""
    old, new = dotted(stored), dotted(given)
    return {key: value for key, value in pins.items() if key in new and new[key] == old.get(key)}


def with_values(config: Record, values: Record) -> Record:
    config = copy.deepcopy(config)
    set_values(config, values)
    return config


def set_values(config: object, values: Record) -> None:
    """In a typed config or a plain one. `values` is by dotted key."""
    for key, value in values.items():
        *groups, name = key.split(".")
        group: Any = config if isinstance(config, dict) else vars(config)
        for inner in groups:
            group = group[inner] if isinstance(group[inner], dict) else vars(group[inner])
        group[name] = copy.deepcopy(value)


def announce(values: Record, owner: object) -> None:
    if values:
        listed = " ".join(f"{key}={json.dumps(value)}" for key, value in values.items())
        logger.info("%s goes on as it began, with %s.", owner, listed)
