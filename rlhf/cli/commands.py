"""The table of commands, and what each does between its arguments and its stage."""

import logging
import os
import re
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from rlhf.cli.parsing import CONFIG_ARGUMENTS, MULTIRUN, OVERRIDES, Command, user_path
from rlhf.config.build import build, field_types, to_dict
from rlhf.config.checks import missing_inputs, require_inputs, resolve
from rlhf.config.compose import TASK, Request, compose, note_demo
from rlhf.config.data import SourcesConfig
from rlhf.config.experiment import CONFIG_CLASSES, read_stored
from rlhf.config.files import read_file
from rlhf.config.layers import Layer, merge, only_known, to_layer
from rlhf.config.overrides import expand_sweeps, parse_overrides
from rlhf.config.presets import options
from rlhf.config.schema import TrainConfig
from rlhf.config.study import STUDY_FILE, CompareConfig, plan_study, read_study
from rlhf.errors import UserError

logger = logging.getLogger(__name__)

# What `rlhf eval RUN` takes from a run of `train`. The weights, and so LoRA and the revision, come from its folder.
EVAL_INHERITS = (
    *("data", "reward", "score", "rollout", "eval.temperature", "eval.samples"),
    *("model.trust_remote_code", "model.chat_template", "model.chat_template_kwargs"),
)
DATA_LOCATION = [f"data.{name}" for name in field_types(SourcesConfig)]


def run_stage(command: Command, args: Namespace) -> None:
    if getattr(args, "multirun", False):
        _sweep(command, args)
        return
    request = _request(command.config_class, args, args.overrides)
    config = _checked(command.config_class, request)
    if isinstance(config, TrainConfig):
        note_demo(request)
    _start(command, args, config)


def compare(command: Command, args: Namespace) -> None:
    request = _request(CompareConfig, args, args.overrides)
    study = plan_study(request)
    note_demo(request)
    _start(command, args, study)


def resume(_: Command, args: Namespace) -> None:
    folder = args.run
    if (folder / STUDY_FILE).is_file():
        study = read_study(folder, parse_overrides(CompareConfig, args.overrides))
        COMMANDS["compare"].stage(study)
        return
    kind, stored = read_stored(folder)
    cls = COMMANDS[kind].config_class
    overrides = parse_overrides(cls, args.overrides)
    if ("run", "dir") in overrides:
        raise UserError(f"A run goes on in its own folder. To move it, move {folder} and resume it there.")
    config = resolve(build(cls, merge(to_layer(cls, stored), overrides, {("run", "dir"): str(folder)})))
    if missing_inputs(config):
        raise UserError(
            f"{folder} got its data, rewards or estimator from Python. "
            "To continue it, call rlhf.train again with the same arguments and this folder as run.dir."
        )
    COMMANDS[kind].stage(config)


def evaluate(command: Command, args: Namespace) -> None:
    cls, overrides = command.config_class, list(args.overrides)
    model = overrides.pop(0) if overrides and _names_a_model(overrides[0]) else None
    request = _request(cls, args, overrides)
    if model is not None:
        inherited = {} if request.sets(TASK) else only_known(cls, _run_defaults(user_path(model)))
        if request.sets(("data", "train")) or request.sets(("data", "eval")):
            inherited = {key: value for key, value in inherited.items() if ".".join(key) not in DATA_LOCATION}
        request = replace(request, files=(inherited, *request.files)).then({("model", "name"): model})
    _start(command, args, _checked(cls, request))


def export(command: Command, args: Namespace) -> None:
    source = args.source
    if not source.is_dir():
        raise UserError(f"There is no folder {source}. Give a run's folder, or one of its checkpoints.")
    command.stage(source, args.output, dtype=args.dtype, adapter=args.adapter)


def report(_: Command, args: Namespace) -> None:
    from rlhf.tracking.report import PLOT_SUFFIXES, find_runs, save_reward_plot, write_report

    folders = find_runs(args.runs)
    beside = args.runs[0] if len(args.runs) == 1 and not (args.runs[0] / STUDY_FILE).exists() else Path()
    # A study's own page, which holds its verdict, is not overwritten.
    output = args.output or beside / ("runs.html" if (beside / STUDY_FILE).exists() else "report.html")
    if output.is_dir():
        raise UserError(f"--output: {output} is a folder. Name a file, such as {output / 'page.html'}.")
    write = save_reward_plot if output.suffix.lower() in PLOT_SUFFIXES else write_report
    logger.info("Report: %s", write(folders, output))


def _request(cls: type, args: Namespace, overrides: list[str]) -> Request:
    files = tuple(read_file(cls, path) for path in args.config or ())
    return Request(files, (parse_overrides(cls, overrides),), args.config_dir)


def _checked(cls: type, request: Request) -> Any:
    config: Any = resolve(compose(cls, request))
    require_inputs(config)
    return config


def _start(command: Command, args: Namespace, config: Any) -> None:
    if args.cfg:
        print(yaml.safe_dump(to_dict(config), sort_keys=False, allow_unicode=True), end="")
    else:
        command.stage(config)


def _sweep(command: Command, args: Namespace) -> None:
    cls = command.config_class
    points = expand_sweeps(args.overrides, {group: options(group, args.config_dir) for group in ("algo", "task")})
    requests = {_point_name(index, points): _request(cls, args, point) for index, point in enumerate(points)}
    configs = {name: _checked(cls, request) for name, request in requests.items()}
    if len({config.run.dir for config in configs.values()}) > 1:
        raise UserError("run.dir cannot be swept: it is the folder that holds all of a sweep's runs.")
    if cls is TrainConfig:
        note_demo(next(iter(requests.values())))
    if args.cfg:
        print(yaml.safe_dump_all(to_dict(list(configs.values())), sort_keys=False, allow_unicode=True), end="")
        return

    from rlhf.training.sweep import sweep

    sweep(command.stage, configs)


def _point_name(index: int, points: list[list[str]]) -> str:
    """A run's number and its swept values, as a folder's name."""
    swept = [argument for argument in points[index] if any(argument not in point for point in points)]
    name = "_".join([f"{index:0{len(str(len(points) - 1))}}", *swept])
    return re.sub(r"[^\w.-]+", "-", name).encode()[:100].decode(errors="ignore").rstrip(".-")


def _names_a_model(argument: str) -> bool:
    return os.path.exists(user_path(argument)) or not ("=" in argument or argument.startswith("~"))


def _run_defaults(model: Path) -> Layer:
    """The settings of the `train` run that a run's, a model's or a checkpoint's folder belongs to."""
    folder = model.resolve()
    owners = [folder, *(path.parent for path in (folder, *folder.parents[:2]) if path.name in ("model", "checkpoints"))]
    kind, stored = next((read_stored(run) for run in owners if os.path.isfile(run / "run.json")), ("", {}))
    if kind != "train":
        return {}
    prefixes = [tuple(key.split(".")) for key in EVAL_INHERITS]
    layer = to_layer(TrainConfig, stored)
    return {key: value for key, value in layer.items() if any(key[: len(start)] == start for start in prefixes)}


COMMANDS = {
    "train": Command(
        "reinforcement learning with PPO, RLOO, GRPO or REINFORCE++",
        run_stage,
        CONFIG_ARGUMENTS | MULTIRUN,
        CONFIG_CLASSES["train"],
        "rlhf.training.rl:train",
    ),
    "check": Command(
        "try train's arguments without training",
        run_stage,
        CONFIG_ARGUMENTS,
        CONFIG_CLASSES["train"],
        "rlhf.commands.check:check",
    ),
    "resume": Command("continue a run or a study", resume, {"run": {"type": user_path, "metavar": "RUN"}} | OVERRIDES),
    "sft": Command(
        "supervised fine-tuning",
        run_stage,
        CONFIG_ARGUMENTS | MULTIRUN,
        CONFIG_CLASSES["sft"],
        "rlhf.training.sft:train",
    ),
    "rm": Command(
        "train a reward model on preference pairs",
        run_stage,
        CONFIG_ARGUMENTS | MULTIRUN,
        CONFIG_CLASSES["rm"],
        "rlhf.training.reward_model:train",
    ),
    "eval": Command(
        "score a run or a model: rlhf eval RUN_OR_MODEL [key=value ...]",
        evaluate,
        CONFIG_ARGUMENTS,
        "rlhf.config.evaluation:EvalConfig",
        "rlhf.commands.eval:evaluate",
    ),
    "export": Command(
        "write a run's model as a plain transformers folder",
        export,
        {
            "source": {"type": user_path, "metavar": "RUN_OR_CHECKPOINT"},
            "output": {"type": user_path, "metavar": "OUTPUT"},
            "--dtype": {"choices": ["float32", "bfloat16", "float16"], "help": "the type of the written weights"},
            "--adapter": {"action": "store_true", "help": "write the LoRA adapter instead of merging it"},
        },
        stage_name="rlhf.runs.export:export",
    ),
    "compare": Command(
        "train estimators or settings against each other over seeds",
        compare,
        CONFIG_ARGUMENTS,
        "rlhf.config.study:CompareConfig",
        "rlhf.commands.compare:compare",
    ),
    "report": Command(
        "write one HTML page about runs",
        report,
        {
            "runs": {"type": user_path, "nargs": "+", "metavar": "RUN", "help": "a run, or a folder of runs"},
            "-o --output": {"type": user_path, "metavar": "FILE", "help": "the page, or a .png, .svg or .pdf plot"},
        },
    ),
}
