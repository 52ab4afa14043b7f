"""The report's numbers and tables, as text: what the runs were, and where they started and ended."""

import shlex
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from rlhf.config.secrets import hide
from rlhf.runs.logs import RunHistory
from rlhf.tracking.arms import UNSET, Arm, all_runs, settings
from rlhf.tracking.formatting import (
    HEADLINES,
    HELD_OUT_HEADLINES,
    duration,
    for_each_set,
    held_out_sets,
    is_on_training_data,
    metric_name,
    number,
)

Table = tuple[list[str], list[list[str]]]
"""Headers and rows."""

END_STEPS = 5
"""One training step is noisy, so a run's end is the mean of up to this many."""


class Tile(NamedTuple):
    name: str
    value: str
    detail: str


def common_facts(runs: Sequence[RunHistory]) -> list[str]:
    """For the line beneath the title."""
    experiments = [settings(run) for run in runs]
    facts = []
    for key, wording in {"command": "rlhf {}", "algo.name": "{}", "model.name": "{}", "task": "task {}"}.items():
        first, *others = {experiment.get(key, "null") for experiment in experiments}
        if not others and first != "null":
            facts.append(wording.format(first))
    if len(runs) > 1:
        return [*facts, f"{len(runs)} runs"]
    return [*facts, f"seed {runs[0].config.get('seed', 0)}", f"{_steps(runs[0])} steps"]


def command_line(run: RunHistory) -> str:
    command = hide({"command": run.command})["command"]
    return command if isinstance(command, str) else shlex.join(command)


def headline_tiles(run: RunHistory) -> list[Tile]:
    tiles = []
    for key in _headline_keys([run]):
        (first_step, first_value), *later = run.series(key).items()
        detail = f"at step {first_step}" if first_step else "before training"
        if later:
            detail = f"from {number(float(first_value))} {detail}"
        tiles.append(Tile(metric_name(key, evaluated([run])), number(_final_value([run], key)), detail))
    memory = run.summary.get("peak_memory_gb")
    return [*tiles, Tile("time", duration(_seconds(run)), f"peak memory {memory:.1f} GB" if memory else "")]


def headline_table(arms: Sequence[Arm]) -> Table:
    keys = _headline_keys(all_runs(arms))
    rows = []
    for arm in arms:
        fewest, most = min(map(_steps, arm.runs)), max(map(_steps, arm.runs))
        steps = str(most) if fewest == most else f"{fewest} to {most}"
        values = [number(_final_value(arm.runs, key)) for key in keys]
        time = duration(fmean(map(_seconds, arm.runs)))
        rows.append([arm.label, str(len(arm.runs)), steps, *values, time])
    names = [metric_name(key, evaluated(all_runs(arms))) for key in keys]
    return ["arm", "runs", "steps", *names, "time"], rows


def final_values_table(arms: Sequence[Arm]) -> Table:
    """Every metric, also those of a user's own reward or estimator, which have no chart."""
    keys: set[str] = set()
    for run in all_runs(arms):
        keys.update(*run.metrics, *run.evals)
    rows = []
    for key in sorted(keys - {"step"}):
        name = f"{key} (on training data)" if is_on_training_data(key, keys) else key
        rows.append([name, *(number(_final_value(arm.runs, key)) for arm in arms)])
    return ["metric", *(arm.label for arm in arms)], rows


def settings_tables(arms: Sequence[Arm]) -> tuple[Table, Table]:
    """The settings in which the arms differ, and those that they share."""
    differing, shared = [], []
    for key in dict.fromkeys(key for arm in arms for key in arm.settings):
        values = [arm.settings.get(key, UNSET) for arm in arms]
        if len(set(values)) > 1:
            differing.append([key, *values])
        elif key != "command":
            shared.append([key, values[0]])
    return (["key", *(arm.label for arm in arms)], differing), (["key", "value"], shared)


def _steps(run: RunHistory) -> int:
    return run.metrics[-1]["step"] if run.metrics else 0


def _seconds(run: RunHistory) -> float:
    """A summary from before a resume is out of date."""
    if run.summary.get("steps") == _steps(run) and run.summary.get("seconds"):
        return run.summary["seconds"]
    return sum(run.series("time/step").values())


def _final_value(runs: Sequence[RunHistory], key: str) -> float | None:
    """The mean over the runs that have the metric: of their last evaluation, or of their last few steps."""
    ends = []
    for run in runs:
        values = list(run.series(key).values())
        if not values:
            continue
        half = max(len(values) // 2, 1)
        count = 1 if key.startswith("eval/") else min(END_STEPS, half)
        ends.append(fmean(values[-count:]))
    return fmean(ends) if ends else None


def evaluated(runs: Sequence[RunHistory]) -> set[str]:
    """The names of the metrics in these runs' last evaluations."""
    return {key for run in runs if run.evals for key in run.evals[-1]}


def held_out_headlines(run: RunHistory) -> list[str]:
    return for_each_set(HELD_OUT_HEADLINES[run.kind], held_out_sets(run.evals[-1] if run.evals else ()))


def _headline_keys(runs: Sequence[RunHistory]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in (*held_out_headlines(run), *HEADLINES[run.kind]))
    logged = [key for key in keys if any(run.series(key) for run in runs)]
    return [key for key in logged if not key.endswith("grad_norm")]
