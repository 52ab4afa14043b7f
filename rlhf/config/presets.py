"""The edge to Hydra, which composes the options of `algo=` and `task=` under configs/ and `--config-dir`."""

import contextlib
import copy
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import yaml

from rlhf.config.files import naming, read_as_yaml, read_map, read_tree
from rlhf.config.interpolation import to_hydra
from rlhf.config.layers import Selection, merge, to_layer
from rlhf.config.schema.algo import AlgoConfig
from rlhf.config.schema.keys import CONFIGS_DIR, field_types, suggest
from rlhf.config.schema.stages import TrainConfig
from rlhf.errors import UserError
from rlhf.types import Record

GROUPS = ("algo", "task", "tuning")
PREFERENCE_LOSSES = {"dpo": "sigmoid", "ipo": "ipo", "kto": "kto"}
HEADER = re.compile(r"^\W*@package\s+(\S+)", re.MULTILINE)
SCHEME = "rlhf"
HYDRAS_OWN = ("defaults", "hydra")


def options(group: str, config_dir: Path | None = None) -> list[str]:
    """The names that `algo=` or `task=` can take."""
    built_in = _names(CONFIGS_DIR / group)
    if config_dir is None:
        return built_in
    if not config_dir.is_dir():
        raise UserError(f"--config-dir: there is no folder {config_dir}.")
    own = _names(config_dir / group)
    clashes = sorted(set(own) & set(built_in))
    if clashes:  # Hydra would take the built-in one without a word.
        raise UserError(f"{config_dir / group / clashes[0]}.yaml has a built-in option's name. Rename it.")
    return built_in + own


def load_presets(algo: str | None, task: str | None, config_dir: Path | None) -> Record:
    """What an algo, a task and that pair's tuning set, with nothing resolved. With no algo, the task may pick one."""
    for group, name in (("algo", algo), ("task", task)):
        if name is not None:
            _require_option(group, name, config_dir)
    picked, values = _compose(config_dir, algo=algo, task=task)
    named = values["algo"].get("name", picked)
    if algo is None and picked == AlgoConfig.name != named:  # By `algo: rloo`, as a --config file picks it.
        return load_presets(named, task, config_dir)
    if isinstance(values.get("task"), dict) or "tuning" in values:
        raise UserError(f"The files for task={task} must start with the line '# @package _global_'.")
    if named != picked:
        _require_one_algo(values["algo"], _compose(config_dir, algo=picked)[1]["algo"], task)
    return copy.deepcopy(values | {"algo": values["algo"] | {"name": picked}})


def _require_option(group: str, name: str, config_dir: Path | None) -> None:
    valid = {group: options(group, config_dir) for group in GROUPS}[group]
    if name in valid:
        return
    if group == "algo" and name in PREFERENCE_LOSSES:
        command = f"rlhf dpo dpo.loss={PREFERENCE_LOSSES[name]}"
        raise UserError(f"{name} learns from stored preferences, so it is a command and no algo: `{command}`.")
    raise UserError(
        f"There is no {group} {name!r}. {suggest(name, valid, f'{group}=')} --config-dir adds options of your own."
    )


def _require_one_algo(composed: Record, alone: Record, task: str | None) -> None:
    """A task that includes an algo's file, as `defaults: [/algo/rloo]` does, would mix it into any other algo."""
    if composed["name"] != alone.get("name") and composed.get("estimator") != alone.get("estimator"):
        raise UserError(
            f"task={task} includes algo={composed['name']}, which would be mixed with the algo of the run. "
            f"Write `override /algo: {composed['name']}` in its defaults list."
        )


def _compose(config_dir: Path | None, **choices: str | None) -> tuple[str, Record]:
    """The algo that Hydra took, and the values."""
    overrides = [f"{group}={_quote(name)}" for group, name in choices.items() if name]
    if config_dir is None:
        return _compose_built_in(*overrides)

    _register_source()
    search_path = _quote(f"{SCHEME}://{config_dir.resolve()}")
    return _run_hydra(*overrides, f"hydra.searchpath=[{search_path}]")


def _run_hydra(*overrides: str) -> tuple[str, Record]:
    import hydra
    import omegaconf

    try:
        with own_hydra(), hydra.initialize_config_dir(str(CONFIGS_DIR), version_base="1.3"):
            composed = hydra.compose("train", list(overrides), return_hydra_config=True)
    except (hydra.errors.HydraException, omegaconf.errors.OmegaConfBaseException, ValueError) as error:
        raise UserError(f"Cannot compose {' '.join(overrides)}: {str(error) or error.__cause__}") from None
    ours = omegaconf.OmegaConf.masked_copy(composed, [str(name) for name in composed if name != "hydra"])
    return composed.hydra.runtime.choices.algo, cast(Record, omegaconf.OmegaConf.to_container(ours))


# Composing is slow, and a sweep asks for the same pair many times. Users' files may change, so they are not kept.
_compose_built_in = functools.cache(_run_hydra)


@contextlib.contextmanager
def own_hydra() -> Iterator[None]:
    """Hydra is one global object, and the script that calls `rlhf.train` may be a Hydra application itself."""
    from hydra.core.global_hydra import GlobalHydra

    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = outer


def _names(folder: Path) -> list[str]:
    return sorted(file.stem for file in folder.glob("*.yaml"))


def _quote(text: str) -> str:
    return "'" + text.replace("'", "\\'") + "'"


def _register_source() -> None:
    """Has Hydra read a file under `--config-dir` as a `--config` file is read, with the same encodings and limits."""
    from hydra._internal.core_plugins.file_config_source import FileConfigSource
    from hydra._internal.sources_registry import SourcesRegistry
    from hydra.plugins.config_source import ConfigResult
    from omegaconf import OmegaConf

    class PresetFiles(FileConfigSource):
        @staticmethod
        def scheme() -> str:
            return SCHEME

        def load_config(self, config_path: str) -> ConfigResult:
            name = Path(self._normalize_file_name(config_path))
            path = Path(self.path) / name
            with naming(path):
                package, values = _read(read_tree(path), group=name.parent.parts)
                if not values and name.parent.name in ("algo", "task"):
                    raise UserError("the file is empty, so it sets no keys.")
            return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), header={"package": package})

    SourcesRegistry.instance().register(PresetFiles)


def _read(tree: yaml.MappingNode, group: tuple[str, ...]) -> tuple[str | None, Record]:
    """The package that the file's keys go into, if not its group's, and its values."""
    theirs = {name.value: item for name, item in tree.value if name.value in HYDRAS_OWN}
    hydras = {name: read_as_yaml(item) for name, item in theirs.items()}
    tree.value = [(name, item) for name, item in tree.value if name.value not in theirs]
    names = {name.value.partition(".")[0] for name, _ in tree.value}

    header = HEADER.search((tree.start_mark.buffer or "")[: tree.start_mark.pointer])
    package = header[1] if header else None
    if not header and ".".join(group) in GROUPS and (not names or names & field_types(TrainConfig).keys()):
        package = "_global_"
    if package != "_global_":
        place = tuple(package.split(".")) if package else group
        return package, hydras | to_hydra(read_map(TrainConfig, tree, place, is_preset=True))

    # Hydra knows neither dotted keys nor `algo: rloo`, so they are spelt out before it merges the files.
    given = read_map(TrainConfig, tree, is_preset=True)
    layer = to_layer(TrainConfig, given)
    values = merge(layer)
    if isinstance(layer.get(("reward",)), Selection) and not any(values["reward"].values()):
        values["reward"] = given["reward"]
    return package, hydras | to_hydra(values)
