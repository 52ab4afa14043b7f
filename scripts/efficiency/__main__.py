"""Runs the study of docs/results/efficiency.md. Finished runs are kept, so the same command goes on."""

import argparse
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import rlhf

from .study import Study
from .tables import tables
from .tasks import TASKS, VARIANTS
from .workers import Workers

STAGES = ("tune", "screen", "final", "control", "shares", "sentiment")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", default=STAGES, help=f"some of {', '.join(STAGES)}; or peer, or tables")
    parser.add_argument("--output", type=Path, default=Path("runs/efficiency"), help="where the runs go")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--completions", type=int, default=2304, help="in a whole run")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="further keys of `rlhf train`")
    parser.add_argument("--peer-minutes", type=float, default=40, help="of TRL's training, for each seed")
    parser.add_argument("--peer-seeds", type=int, choices=(1, 2, 3), default=1, help="how many TRL trains")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.stages) - {*STAGES, "peer", "tables"}:
        parser.error(f"there is no stage {min(unknown)!r}. Choose from {', '.join(STAGES)}, peer and tables.")
    if "peer" in arguments.stages and arguments.jobs > 1:
        parser.error("the stage peer times each run alone. Leave out --jobs.")
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(argv)
    folder = arguments.output.resolve()
    tasks = [TASKS[name] for name in arguments.tasks]
    for task in (*TASKS.values(), *VARIANTS):
        task.write(folder)
    with closing(Workers(arguments.jobs, folder / "logs")) as workers:
        study = Study(folder, tasks, arguments.model, arguments.completions, arguments.set, workers)
        for stage in arguments.stages:
            if stage == "peer":
                rlhf.tune_process()
                from .peer import race  # It needs TRL.

                race(study, arguments.peer_minutes, arguments.peer_seeds)
            elif stage in STAGES:
                getattr(study, stage)()
    print(tables(folder))


if __name__ == "__main__":
    main()
