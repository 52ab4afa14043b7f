"""Trains each estimator, and TRL's GRPO, for the same time from the same model, and draws their validation curves.

Only the steps' time counts: loading, saving and evaluating do not. Finished work is kept, and the rest goes on.
"""

import argparse
import json
import multiprocessing
import sys
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import matplotlib.style
from matplotlib.figure import Figure

import rlhf
from rlhf.config.checks import resolve
from rlhf.config.load import Request, compose
from rlhf.config.overrides import parse_overrides
from rlhf.config.schema.inference import EvalConfig
from rlhf.config.schema.keys import find_type
from rlhf.config.schema.stages import TrainConfig
from rlhf.config.study import DEFAULT_ALGOS
from rlhf.errors import UserError
from rlhf.runs.folder import RunFolder
from rlhf.runs.logs import read_run
from rlhf.runs.records import read_object, write_record
from rlhf.tracking.report.plots import STYLE, colour
from rlhf.types import Metrics
from scripts.markdown import markdown_table

TRL = "trl"
RL_ALONE = ("train.budget=null", "train.steps=100000", "train.schedule=constant", "algo.warm_start.steps=0")
METRICS = {
    "reward/mean": "validation reward",
    "reward/instructions/ifeval": "mean of the four accuracies",
    "completion/repeating": "loops",
    "completion/length": "tokens",
}
POINTS_FILE = "points.json"


class Point(NamedTuple):
    step: int
    minutes: float
    metrics: Metrics


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.ifeval.curves", description=__doc__)
    parser.add_argument("model", help="the hub id or the model's folder to start from; `rlhf export` makes one")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help="settings for every arm, beside task=ifeval")
    parser.add_argument("--arms", default=",".join([*DEFAULT_ALGOS, TRL]), help="each may have a rate, as in trl@3e-5")
    parser.add_argument("--minutes", type=float, default=20, help="of training, for each arm")
    parser.add_argument("--trl-points", type=int, default=4, help="TRL's evaluations; ours follow eval.every")
    parser.add_argument("--trl-settings", type=json.loads, default={}, help="further keys of GRPOConfig, as JSON")
    parser.add_argument("--output", type=Path, default=Path("runs/ifeval-curves"), help="where the runs go")
    return parser.parse_intermixed_args(argv)


def keys_of(arm: str, arguments: argparse.Namespace) -> list[str]:
    name, _, rate = arm.partition("@")
    algo = "trl_grpo" if name == TRL else name
    keys = ["task=ifeval", f"algo={algo}", f"model.name={arguments.model}", *RL_ALONE, *arguments.keys]
    keys = [key for key in keys if algo == "ppo" or not key.startswith("critic.")]
    return [*keys, f"train.lr={rate}"] if rate else keys


def config_of(keys: list[str]) -> TrainConfig:
    return resolve(compose(TrainConfig, Request(overrides=(parse_overrides(TrainConfig, keys),))))


def run_ours(keys: list[str], folder: Path, arguments: argparse.Namespace) -> list[Point]:
    rlhf.tune_process()
    files = RunFolder(folder)
    seconds = read_run(folder).series("time/step") if files.has_steps() else {}

    def is_time_up(step: int, metrics: Metrics) -> bool:
        seconds[step] = metrics["time/step"]
        # A resume takes again the steps after its checkpoint.
        return sum(taken for earlier, taken in seconds.items() if earlier <= step) >= 60 * arguments.minutes

    if not files.has_final_model:
        rlhf.train([*keys, f"run.dir={folder}"], callbacks=is_time_up)
    run = read_run(folder)
    spent = list(accumulate(run.series("time/step").values(), initial=0.0))
    by_step = {row["step"]: {name: row[f"eval/{name}"] for name in METRICS} for row in run.evals}
    return [Point(step, spent[step] / 60, metrics) for step, metrics in by_step.items()]


def run_trl(keys: list[str], folder: Path, arguments: argparse.Namespace) -> list[Point]:
    """Its checkpoints are evaluated by us, as our own runs are."""
    from scripts.ifeval import trl_grpo

    trl_grpo.train(config_of(keys), folder, 60 * arguments.minutes, arguments.trl_points, arguments.trl_settings)
    saved = [(arguments.model, {"step": 0, "seconds": 0}), *trl_grpo.saved_points(folder)]
    return [
        Point(at["step"], at["seconds"] / 60, evaluate(str(model), keys, folder / f"eval-{at['step']}"))
        for model, at in saved
    ]


def evaluate(model: str, keys: list[str], folder: Path, metrics: Iterable[str] = METRICS) -> Metrics:
    results = read_object(folder / "eval.json")
    if not results:
        shared = [key for key in keys if find_type(EvalConfig, tuple(key.partition("=")[0].lstrip("+~").split(".")))]
        # `rlhf eval` would take every prompt, where a run's own evaluations have a limit.
        most = json.dumps(config_of(keys).eval.max_prompts)
        results = rlhf.evaluate([*shared, f"eval.max_prompts={most}", f"model.name={model}", f"run.dir={folder}"])
    return {name: results["model"][name]["mean"] for name in metrics}


def run_arm(arm: str, arguments: argparse.Namespace) -> None:
    run = run_trl if arm.partition("@")[0] == TRL else run_ours
    folder = arguments.output / arm
    try:
        points = run(keys_of(arm, arguments), folder, arguments)
    except UserError as error:
        sys.exit(f"Error: {error}")
    write_record(folder / POINTS_FILE, {"points": points})


def points_of(arm: str, arguments: argparse.Namespace) -> list[Point]:
    folder = arguments.output / arm
    asked = json.dumps([keys_of(arm, arguments), arguments.minutes, arm.startswith(TRL) and arguments.trl_settings])
    record = arguments.output / f"{arm}.json"
    if folder.exists() and record.exists() and record.read_text() != asked:
        raise UserError(f"{folder} was trained with other settings or minutes. Give another --output.")
    record.write_text(asked)
    if not (folder / POINTS_FILE).exists():
        # In a process of its own, so that no arm inherits another's threads, allocator or caches.
        process = multiprocessing.get_context("spawn").Process(target=run_arm, args=(arm, arguments))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"{arm} did not finish. The same command goes on with it.")
    return [Point(*point) for point in read_object(folder / POINTS_FILE)["points"]]


def draw(curves: dict[str, list[Point]], path: Path) -> None:
    with matplotlib.style.context(["default", STYLE, {"font.size": 10}]):
        figure = Figure(figsize=(9.2, 3.4), layout="constrained")
        for axes, (metric, label) in zip(figure.subplots(1, 2), METRICS.items(), strict=False):
            for index, (arm, points) in enumerate(curves.items()):
                minutes, values = [point.minutes for point in points], [point.metrics[metric] for point in points]
                axes.plot(minutes, values, "o-", color=colour(index), markersize=3, label=arm)
            axes.set(xlabel="minutes of training", ylabel=label)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
        figure.savefig(path, dpi=160)


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    arms = arguments.arms.split(",")
    for arm in arms:
        config_of(keys_of(arm, arguments))  # A mistake shows before the long work.
    arguments.output.mkdir(parents=True, exist_ok=True)
    curves = {arm: points_of(arm, arguments) for arm in arms}

    rows = [
        [arm, str(point.step), f"{point.minutes:.1f}", *(f"{point.metrics[name]:.3f}" for name in METRICS)]
        for arm, points in curves.items()
        for point in points
    ]
    print(markdown_table(["arm", "step", "minutes", *METRICS.values()], rows))
    draw(curves, arguments.output / "curves.png")
    print(f"\nCurves: {arguments.output / 'curves.png'}")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error}")
