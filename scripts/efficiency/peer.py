"""The race on `chains`: our GRPO, `algo=efficient` and TRL's GRPO, on seeds and rows that chose nothing."""

from pathlib import Path

import torch

from rlhf.evaluation.race import Curve, cost_to_reach, curve_of, final_score, seconds_spent
from rlhf.runs.logs import read_run
from rlhf.runtime.allocator import reused_memory
from scripts.ifeval import trl_grpo
from scripts.ifeval.curves import config_of, evaluate

from .study import FINAL_SEEDS, GRPO, WITH_HINTS, Study
from .tasks import FRESH_CHAINS

SEEDS = [seed + len(FINAL_SEEDS) for seed in FINAL_SEEDS]
EVALUATIONS, TRL_EVALUATIONS = 8, 4
TRL_MICRO_BATCH = 2
"""On a CPU, 2 and 4 take about as long, and 8 is slower."""
SCORE = "reward/mean"


def race(study: Study, minutes: float, trl_seeds: int) -> None:
    """The score to reach is where our GRPO ends. TRL trains for `minutes` on each of its seeds."""
    grpo = [study.final_job(FRESH_CHAINS, GRPO, seed, EVALUATIONS) for seed in SEEDS]
    preset = [study.final_job(FRESH_CHAINS, WITH_HINTS, seed, EVALUATIONS) for seed in SEEDS]
    study.workers.run_all([*grpo, *preset])  # The preset comes last, to be timed next to TRL.
    curves = {"GRPO": [_curve(job.folder) for job in grpo], "efficient": [_curve(job.folder) for job in preset]}
    untrained = curves["GRPO"][0][0]
    curves["TRL"] = [
        [untrained, *_trl_curve([*job.keys, "algo=trl_grpo"], study.folder / f"peer/trl-seed{seed}", minutes)]
        for seed, job in zip(SEEDS[:trl_seeds], grpo, strict=False)
    ]
    score = final_score(curves["GRPO"])
    for name, own in curves.items():
        seconds = cost_to_reach(score, own)
        outcome = f"not in {min(curve[-1][0] for curve in own):.0f}" if seconds is None else f"in {seconds:.0f}"
        print(f"{name} reaches {score:.3f} {outcome} s, and ends at {final_score(own):.3f}")


def _curve(folder: Path) -> Curve:
    run = read_run(folder)
    return curve_of(run.series(f"eval/{SCORE}"), seconds_spent(run))


def _trl_curve(keys: list[str], folder: Path, minutes: float) -> Curve:
    config = config_of(keys)
    settings = {} if torch.cuda.is_available() else trl_grpo.micro_batches(config, TRL_MICRO_BATCH)
    with reused_memory(torch.device("cpu")):  # As our own runs have.
        trl_grpo.train(config, folder, 60 * minutes, TRL_EVALUATIONS, settings)
    curve = []
    for model, at in trl_grpo.saved_points(folder):
        score = evaluate(str(model), keys, folder / f"eval-{at['step']}", [SCORE])[SCORE]
        print(f"{model}: {score:.3f} after {at['seconds']:.0f} s", flush=True)
        curve.append((at["seconds"], score))
    return curve
