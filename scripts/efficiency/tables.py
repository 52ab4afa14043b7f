"""The study's figures, as Markdown."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

from rlhf.evaluation.race import Race
from rlhf.runs.logs import RunHistory, read_run
from scripts.markdown import markdown_table

from .study import FINAL_SEEDS, mean_score


def tables(folder: Path) -> str:
    blocks = []
    for task in sorted(folder.glob("tune/*/")):
        blocks += [f"Tuning on {task.name}", _choices(task)]
    for task in sorted(folder.glob("screen/*/")):
        blocks += [f"Screening on {task.name}", _choices(task)]
    for task in sorted(folder.glob("final/*/")):
        blocks += [f"Test set of {task.name}", _results(task)]
    return "\n\n".join(blocks)


def _finished(task: Path) -> list[RunHistory]:
    return [read_run(summary.parent) for summary in sorted(task.glob("*/summary.json"))]


def _scores(run: RunHistory) -> dict[int, float]:
    return run.series("eval/reward/mean")


def _choices(task: Path) -> str:
    return markdown_table(["Run", "Score"], [[run.folder.name, f"{mean_score(run):.3f}"] for run in _finished(task)])


def _results(task: Path) -> str:
    by_arm: dict[str, list[RunHistory]] = defaultdict(list, grpo=[])
    for run in _finished(task):
        by_arm[run.folder.name.rpartition("-seed")[0]].append(run)
    arms = {arm: runs for arm, runs in by_arm.items() if len(runs) == len(FINAL_SEEDS)}
    race = Race.of(arms, _scores) if "grpo" in arms else None
    rows = []
    for arm, runs in arms.items():
        starts, ends = ([list(_scores(run).values())[place] for run in runs] for place in (0, -1))
        equal = fmean(fmean(run.series("batch/equal_groups").values()) for run in runs)
        saving = race.savings[arm]["tokens"] if race else None
        cost = [f"{saving.cost:,.0f}", str(saving)] if saving and saving.cost is not None else ["-", "-"]
        end = f"{fmean(ends):.3f} ({min(ends):.2f} to {max(ends):.2f})"
        rows.append([arm, f"{fmean(starts):.3f}", end, f"{equal:.0%}", *cost])
    reach = f"Tokens to {race.score:.3f}" if race else "Tokens"
    return markdown_table(["Arm", "Start", "End", "Equal groups", reach, "Times fewer"], rows)
