"""Runs the experiments of docs/results/evidence.md, and rewrites its tables and plots. Finished work is kept."""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from rlhf.runs.logs import read_run
from rlhf.runs.results import StudyFolder
from rlhf.tracking.report.arms import Arm
from rlhf.tracking.report.plots import save_reward_figure

from .coins import Coins
from .commands import Command
from .page import difficulty_table, gradients_table, replace_section, study_table
from .tasks import ESTIMATORS, SEEDS, TASKS, Task

Experiment = Task | Coins

PAGE = Path(__file__).parents[2] / "docs/results/evidence.md"
EXPERIMENTS: dict[str, Experiment] = {**TASKS, "coins": Coins()}


def run(experiment: Experiment, folder: Path) -> None:
    for command in experiment.training(folder):
        _rlhf(command)
    for output, command in experiment.measuring(folder).items():
        if not StudyFolder(output).results_file.exists():
            _rlhf(command)


def publish(name: str, experiment: Experiment, folder: Path, page: Path) -> None:
    blocks = [gradients_table(list(experiment.measuring(folder)))]
    if isinstance(experiment, Task):
        arms = {arm: [read_run(folder / f"study/{arm}-seed{seed}") for seed in range(SEEDS)] for arm in ESTIMATORS}
        plot = f"evidence/{name}.png"
        save_reward_figure([Arm(*arm) for arm in arms.items()], page.parent / plot, ("step", "kl/mean", "time"))
        image = f"![Training reward on {name} against steps, KL and time]({plot})"
        blocks += [image, study_table(arms), difficulty_table(arms["grpo"])]
    replace_section(page, name, blocks)


def _rlhf(command: Command) -> None:
    print(f"\n$ rlhf {shlex.join(command)}", flush=True)
    if code := subprocess.run([sys.executable, "-m", "rlhf", *command], check=False).returncode:
        sys.exit(code)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(EXPERIMENTS), help=f"some of {', '.join(EXPERIMENTS)}")
    parser.add_argument("--output", type=Path, default=Path("runs/evidence"), help="where the runs go")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in EXPERIMENTS]:
        parser.error(f"there is no section {unknown[0]!r}. Choose from {', '.join(EXPERIMENTS)}.")
    for name in arguments.sections:
        run(EXPERIMENTS[name], arguments.output / name)
        publish(name, EXPERIMENTS[name], arguments.output / name, PAGE)


if __name__ == "__main__":
    main()
