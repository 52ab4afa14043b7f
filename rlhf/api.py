"""`rlhf.train`: the `train` command for a script or a notebook."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rlhf.config.checks import NAME, require_inputs, resolve
from rlhf.config.compose import Request, compose, note_demo
from rlhf.config.fields import FROM_PYTHON
from rlhf.config.files import read_file, values_layer
from rlhf.config.layers import Layer, Selection
from rlhf.config.overrides import parse_overrides
from rlhf.config.schema import TrainConfig
from rlhf.data.formats import source_names
from rlhf.errors import UserError
from rlhf.tracking.console import notes_for_a_caller
from rlhf.types import Callback, RewardFunction

if TYPE_CHECKING:
    from rlhf.algo.estimation import Estimator
    from rlhf.algo.loss_types import Loss
    from rlhf.runs.result import Run


def train(
    config: Mapping[str, object] | Sequence[str] | str | os.PathLike[str] | None = None,
    *,
    data: object = None,
    rewards: RewardFunction | Sequence[RewardFunction] | Mapping[str, RewardFunction] | None = None,
    tools: Callable[..., object] | Iterable[Callable[..., object]] = (),
    env: object = None,
    estimator: "Estimator | None" = None,
    loss: "Loss | None" = None,
    callbacks: Callback | Iterable[Callback] = (),
) -> "Run":
    """Trains a model as `rlhf train` does, and returns the run.

    Args:
        config: a nested or dotted dict, a list of `key=value` overrides, or the path of a YAML file.
        data: a list of prompts or rows, a `datasets.Dataset`, or what `data.train` takes: a name or several.
        rewards: reward functions. Each is a source under its own name, or under its key in a dict.
        tools: functions that the model may call, in place of `env.tools`.
        env: an environment's class, or a function that makes an instance, in place of `env.path`.
        estimator: an advantage estimator, in place of the algo's.
        loss: a function of a `LossInput` and the `algo.loss` settings, in place of the algo's loss.
        callbacks: called as `callback(step, metrics)` after each step. Returning True ends the run and saves the model.

    Raises:
        UserError, TrainingError or Interrupted, where the command would exit with 2, 1 or 75.
    """
    functions = _by_name(rewards)
    listeners = [callbacks] if callable(callbacks) else list(callbacks)
    _require_callable({"estimator": estimator} if estimator is not None else {})
    _require_callable({f"callbacks[{index}]": listener for index, listener in enumerate(listeners)})
    tools = [tools] if callable(tools) or isinstance(tools, str) else list(tools)
    _require_callable({f"tools[{index}]": tool for index, tool in enumerate(tools)})
    names = source_names(data)
    rows = None if names or isinstance(data, str | os.PathLike) else data
    arguments = _arguments_layer(names or data, rows, functions, estimator) | _environment_layer(tools, env)
    if loss is not None:
        _require_callable({"loss": loss})
        arguments["algo", "loss", "path"] = FROM_PYTHON
    request = _request(config, functions).then(arguments)
    with notes_for_a_caller():
        resolved = resolve(compose(TrainConfig, request))
        require_inputs(resolved, given=[".".join(key) for key in arguments])
        note_demo(request)

        from rlhf.commands.train import train as run  # It loads torch.

        return run(
            resolved,
            rows=rows,
            functions=functions,
            estimator=estimator,
            loss=loss,
            tools=tools,
            env=env,
            callbacks=listeners,
        )


def _request(config: object, functions: Mapping[str, RewardFunction]) -> Request:
    if isinstance(config, str | os.PathLike):
        layer = read_file(TrainConfig, Path(os.path.expanduser(config)))
    elif isinstance(config, Mapping):
        layer = values_layer(TrainConfig, config)
    elif config is None or (isinstance(config, Sequence) and all(isinstance(item, str) for item in config)):
        layer = parse_overrides(TrainConfig, config or ())
    else:
        raise UserError(f"config must be a dict, a list of key=value strings or a path, not {type(config).__name__}.")
    if functions:  # They replace a task's sources, apart from those that the config names.
        layer.setdefault(("reward",), Selection(tuple(key[1] for key in layer if key[0] == "reward" and key[1:])))
    return Request(overrides=(layer,))


def _arguments_layer(
    data: object, rows: object, functions: Mapping[str, RewardFunction], estimator: "Estimator | None"
) -> Layer:
    """What config.yaml records of the arguments. A key that names no file marks the run as started from Python."""
    layer: Layer = {}
    if data is not None:
        layer["data", "train"] = data if rows is None else None
    for name in functions:
        layer |= {("reward", name, "type"): "function", ("reward", name, "path"): None}
    if estimator is not None:
        layer["algo", "estimator", "path"] = FROM_PYTHON
    return layer


def _environment_layer(tools: Sequence[object], env: object) -> Layer:
    layer: Layer = {}
    if tools:
        layer["env", "tools"] = [FROM_PYTHON]
    if env is not None:
        layer |= {("env", "path"): FROM_PYTHON, ("env", "name"): None}
    return layer


def _by_name(rewards: object) -> dict[str, RewardFunction]:
    if rewards is None:
        return {}
    if isinstance(rewards, Mapping):
        functions = dict(rewards)
    else:
        functions = {}
        for function in rewards if isinstance(rewards, list | tuple) else [rewards]:
            functions[_free_name(function, functions)] = function
    _require_callable({f"rewards: {name}": function for name, function in functions.items()})
    return functions


def _free_name(function: object, taken: Mapping[str, object]) -> str:
    function = getattr(function, "func", function)  # A functools.partial has no name of its own.
    name = getattr(function, "__name__", type(function).__name__)
    name = name if NAME.fullmatch(name) else "function"
    candidates = (name, *(f"{name}_{number}" for number in range(2, len(taken) + 2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def _require_callable(given: Mapping[str, object]) -> None:
    for what, value in given.items():
        if not callable(value):
            raise UserError(f"{what} must be a function, not {value!r}. Names and paths go in the config.")
