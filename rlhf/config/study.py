"""The `compare` keys, and the study that they describe: a config for each arm, and a number of seeds."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhf.config.build import build, to_dict
from rlhf.config.checks import NAME, require_inputs, resolve
from rlhf.config.compose import ALGO, Request, compose
from rlhf.config.fields import PositiveCount
from rlhf.config.layers import REMOVE, Layer, merge, to_layer
from rlhf.config.schema import TrainConfig
from rlhf.errors import UserError
from rlhf.types import Record

# A task may tune these for one algo. In a study they decide the prompts and draws, so every arm gets the same.
SHARED_KEYS = (("rollout", "prompts_per_step"), ("rollout", "group_size"), ("train", "steps"))


@dataclass
class CompareSettings:
    algos: list[str] = field(default_factory=lambda: ["ppo", "rloo", "grpo", "reinforce_pp"])
    """One arm for each of these `algo` options."""
    seeds: PositiveCount = 3
    """How many seeds each arm is trained on, counting up from `seed`."""
    arms: dict[str, TrainConfig] = field(default_factory=dict)
    """Further arms: each has a name, and the keys that it overrides. An example is
    `compare.arms.no_kl.algo.kl.coef=0`."""


@dataclass
class CompareConfig(TrainConfig):
    """The keys of `rlhf compare`."""

    compare: CompareSettings = field(default_factory=CompareSettings)


@dataclass
class Study:
    """Every arm's config holds the study's folder and its first seed."""

    arms: dict[str, TrainConfig]
    seeds: PositiveCount

    @property
    def shared(self) -> TrainConfig:
        return next(iter(self.arms.values()))

    def runs(self, folder: Path) -> list[tuple[str, TrainConfig]]:
        """Seed by seed, so that a study that is cut short has whole pairs."""
        runs = []
        for seed in range(self.shared.seed, self.shared.seed + self.seeds):
            for arm, config in copy.deepcopy(self.arms).items():
                config.seed = seed
                config.run.dir = str(folder / f"{arm}-seed{seed}")
                name_in_wandb(config, folder)
                runs.append((arm, config))
        return runs


def name_in_wandb(config: Any, folder: Path) -> None:
    """Puts one of the runs under `folder` in their common group, under a name of its own."""
    wandb, own_name = config.log.wandb, Path(config.run.dir).name
    wandb.group = wandb.group or folder.resolve().name
    wandb.name = f"{wandb.name}-{own_name}" if wandb.name else own_name


def plan_study(request: Request) -> Study:
    """The study that the layers of a `CompareConfig` ask for, with every arm checked."""
    files, overrides = ([_split(layer) for layer in layers] for layers in (request.files, request.overrides))
    common = Request(tuple(rest for _, rest in files), tuple(rest for _, rest in overrides), request.config_dir)
    keys = [setting for layer, _ in files + overrides for setting in layer.items()]
    settings = build(CompareConfig, merge({key: value for key, value in keys if key[1:2] != ("arms",)})).compare
    arms: dict[str, Layer] = {algo: {ALGO: algo} for algo in settings.algos}
    for key, value in keys:
        if key[1:2] == ("arms",) and key[2:]:
            _add_to_arm(arms, key, value)
    if not arms:
        raise UserError("There is nothing to compare. Name some compare.algos, or add compare.arms.NAME.KEY=VALUE.")
    base = to_dict(compose(TrainConfig, common))
    shared: Layer = {key: base[key[0]][key[1]] for key in SHARED_KEYS}
    return Study({name: _arm(name, common.then(shared, layer)) for name, layer in arms.items()}, settings.seeds)


def stored_study(record: Record, folder: Path, overrides: Layer) -> Study:
    """The study that a folder's plan describes. `overrides` apply to every arm, and may set `compare.seeds`."""
    settings, common = _split(overrides)
    if set(settings) - {("compare", "seeds")}:
        raise UserError(f"To change a study's arms, run rlhf compare again with run.dir={folder}.")
    arms = {
        name: merge(to_layer(TrainConfig, values), common, {("run", "dir"): str(folder)})
        for name, values in record["arms"].items()
    }
    seeds = build(CompareConfig, merge({("compare", "seeds"): record["seeds"]}, settings)).compare.seeds
    return Study({name: resolve(build(TrainConfig, values)) for name, values in arms.items()}, seeds)


def _split(layer: Layer) -> tuple[Layer, Layer]:
    """The `compare` keys, and the rest."""
    settings = {key: value for key, value in layer.items() if key[0] == "compare"}
    return settings, {key: value for key, value in layer.items() if key not in settings}


def _add_to_arm(arms: dict[str, Layer], key: tuple[str, ...], value: Any) -> None:
    name, inner = key[2], key[3:]
    if not NAME.fullmatch(name):
        raise UserError(f"compare.arms: an arm's name may hold only letters, digits, _ and -, not {name!r}.")
    if inner[:1] in (("seed",), ("run",)):
        raise UserError(f"{'.'.join(key)}: the arms share their seeds and folder. Set {'.'.join(inner)} for them all.")
    if inner:
        arms.setdefault(name, {})[inner] = value
    elif value is REMOVE:
        arms.pop(name, None)
    else:
        arms.setdefault(name, {})


def _arm(name: str, request: Request) -> TrainConfig:
    try:
        config = resolve(compose(TrainConfig, request))
        require_inputs(config)
    except UserError as error:
        raise UserError(f"In the arm {name}: {error}") from None
    return config
