"""Puts a config together from layers. From the weakest: the schema, algo, task, tuning, files and overrides."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from rlhf.config.build import Config, build, to_dict
from rlhf.config.files import WRITTEN_BY_A_RUN, values_layer
from rlhf.config.hints import field_types
from rlhf.config.keys import Key
from rlhf.config.layers import REMOVE, Layer, merge, only_known, to_layer
from rlhf.config.presets import load_presets
from rlhf.config.schema import AlgoConfig, TrainConfig

logger = logging.getLogger(__name__)

ALGO: Key = ("algo", "name")
TASK: Key = ("task",)
ENV: list[Key] = [("env", name) for name in ("tools", "path", "name", "mcp")]
DEMO_TASK = "sentiment"


@dataclass(frozen=True)
class Request:
    """Everything that the user asked for."""

    files: tuple[Layer, ...] = ()
    overrides: tuple[Layer, ...] = ()
    config_dir: Path | None = None

    @property
    def layers(self) -> tuple[Layer, ...]:
        return (*self.files, *self.overrides)

    def then(self, *layers: Layer) -> "Request":
        return replace(self, overrides=(*self.overrides, *layers))

    def sets(self, key: Key) -> bool:
        """Itself, or anything under it."""
        return any(given[: len(key)] == key for layer in self.layers for given in layer)

    @property
    def is_demo(self) -> bool:
        has_env = any(value for layer in self.layers for key, value in layer.items() if key[:2] in ENV)
        return not self.sets(TASK) and not self.sets(("data", "train")) and not has_env


def compose(cls: type[Config], request: Request) -> Config:
    """The typed config, before `checks.resolve`."""
    if "task" not in field_types(cls):  # `sft`, `rm` and `dpo` have no presets.
        return build(cls, merge(*request.layers))
    is_demo = request.is_demo and issubclass(cls, TrainConfig)
    choices = _final_choices(request, default_task=DEMO_TASK if is_demo else None)
    files = [_without_old_presets(file, choices, request.config_dir) for file in request.files]
    presets = only_known(cls, _presets(choices, request.config_dir))
    return build(cls, merge(presets, *files, *request.overrides))


def note_demo(request: Request) -> None:
    if request.is_demo:
        logger.info("No task and no data.train were given, so this is the demo: task=%s.", DEMO_TASK)


def _choices(layer: Layer) -> Layer:
    """The algo and the task that a layer picks, if any."""
    return {key: layer[key] for key in (ALGO, TASK) if key in layer}


def _final_choices(request: Request, default_task: str | None) -> Layer:
    defaults: Layer = {ALGO: AlgoConfig.name, TASK: default_task}
    choices = dict(defaults)
    for layer in request.layers:
        for key, value in _choices(layer).items():
            choices[key] = defaults[key] if value is REMOVE else value
    return choices


def _presets(choices: Layer, config_dir: Path | None) -> Layer:
    chosen = build(TrainConfig, merge(choices))
    values = load_presets(chosen.algo.name, chosen.task, config_dir)
    return to_layer(TrainConfig, values) | choices


def _without_old_presets(file: Layer, choices: Layer, config_dir: Path | None) -> Layer:
    """A run's config.yaml spells out its algo's and task's values. They must not outlive a change of either."""
    old_choices = choices | _choices(file)
    is_from_a_run = {key[0] for key in file} >= WRITTEN_BY_A_RUN
    if old_choices == choices or not is_from_a_run:
        return file

    old_presets = build(TrainConfig, merge(_presets(old_choices, config_dir)))
    implied = values_layer(TrainConfig, to_dict(old_presets))
    own = {key for key, value in file.items() if key not in implied or implied[key] != value}
    if any(key[0] == "reward" for key in own):  # Part of a source's settings would mean nothing.
        own |= {key for key in file if key[0] == "reward"}
    return {key: value for key, value in file.items() if key in own}
