"""TRL's GRPO with the tuned settings, against `algo=efficient`. Each run has the machine to itself."""

from pathlib import Path

import rlhf
from rlhf.config.schema.inference import EvalConfig
from rlhf.config.schema.keys import find_type
from rlhf.evaluation.race import Curve, cost_to_reach, curve_of, final_score, seconds_spent
from rlhf.runs.logs import read_run
from scripts.ifeval import trl_grpo
from scripts.ifeval.curves import config_of

from .study import EVALUATIONS, FINAL_SEEDS, Study, efficient
from .tasks import Task
from .workers import Job

SCORE = "reward/mean"


def race(study: Study, task: Task, minutes: float, seeds: int) -> None:
    """The score to reach is where our GRPO ended in the stage `final`. TRL trains for `minutes` on each seed."""
    baseline = [_curve(study.final_job(task, [], seed).folder) for seed in FINAL_SEEDS]
    score, folder = final_score(baseline), study.folder / "peer" / task.name
    ours, theirs = [], []
    for seed in FINAL_SEEDS[:seeds]:
        job = Job(folder / f"ours-seed{seed}", study.final_job(task, efficient(task), seed).keys)
        study.workers.run([job])
        ours.append(_curve(job.folder))
        keys = [*study.final_job(task, [], seed).keys, "algo=trl_grpo"]
        theirs.append(_trl_curve(keys, folder / f"trl-seed{seed}", minutes, start=ours[-1][0][1]))
    for name, curves in (("ours", ours), ("TRL", theirs)):
        seconds = cost_to_reach(score, curves)
        outcome = f"not in {max(curve[-1][0] for curve in curves):.0f}" if seconds is None else f"in {seconds:.0f}"
        print(f"{name} reaches {score:.3f} {outcome} s, and ends at {final_score(curves):.3f}")


def _curve(folder: Path) -> Curve:
    run = read_run(folder)
    return curve_of(run.series(f"eval/{SCORE}"), seconds_spent(run))


def _trl_curve(keys: list[str], folder: Path, minutes: float, start: float) -> Curve:
    trl_grpo.train(config_of(keys), folder, 60 * minutes, EVALUATIONS, {})
    shared = [key for key in keys if find_type(EvalConfig, tuple(key.partition("=")[0].split(".")))]
    curve = [(0.0, start)]
    for model, at in trl_grpo.saved_points(folder):
        curve.append((at["seconds"], rlhf.evaluate(shared, model=model)["model"][SCORE]["mean"]))
    return curve
