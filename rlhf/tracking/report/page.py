"""The page about any number of runs, with its charts and tables; and the page of `rlhf gradients`."""

import base64
import hashlib
import os
import shlex
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from statistics import fmean

import jinja2
from markupsafe import Markup

from rlhf.config.secrets import hide, plain
from rlhf.errors import UserError
from rlhf.runs import atomic
from rlhf.runs.folder import RunFolder
from rlhf.runs.logs import RunHistory, read_run
from rlhf.runs.records import to_json
from rlhf.tracking.formatting import (
    HEADLINES,
    HELD_OUT_HEADLINES,
    Table,
    duration,
    for_each_set,
    held_out_sets,
    is_on_training_data,
    metric_name,
    number,
)
from rlhf.tracking.report.arms import UNSET, Arm, group_into_arms, settings
from rlhf.tracking.report.samples import choose_samples
from rlhf.types import Record

END_STEPS = 5
"""One training step is noisy, so a run's end is the mean of up to this many."""
SAMPLE_CHARACTERS = 4_000_000
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
MAIN_CHART_INCHES = (5.8, 2.7)
FURTHER_CHART_INCHES = (3.75, 2.0)
Chart = tuple[str, str, str]
"""A title, a metric, and what that is drawn against."""
REWARD_CHARTS = (
    ("reward", "reward/mean", "step"),
    ("reward against time", "reward/mean", "time"),
    ("reward against KL", "reward/mean", "kl/mean"),
)
FURTHER_METRICS = (
    "teacher/kl",
    "kl/mean",
    "policy/entropy",
    "completion/variety",
    "completion/length",
    "completion/truncated",
    "episode/turns",
    "episode/env_errors",
    "tools/calls",
    "tools/errors",
    "batch/equal_groups",
    "policy/clip_fraction",
    "policy/grad_norm",
    "train/grad_norm",
    "critic/explained_variance",
    "time/step",
    "time/env",
    "speed/sampled_tokens_per_second",
    "speed/trained_tokens_per_second",
)
GRADIENT_CHARTS = {
    "noise": "noise, in completions (lower is better)",
    "relative_noise": "noise over that of the unbiased gradient",
    "alignment": "alignment of the mean gradient (1 is no bias)",
    "batch_alignment": "alignment of one batch's gradient",
}


def write_report(
    folders: Sequence[Path],
    output: Path,
    *,
    labels: Sequence[str] | None = None,
    table: Table | None = None,
    verdict: str | None = None,
) -> Path:
    """`labels` has one for each folder. `table` (headers and rows) and `verdict` are a study's results."""
    from rlhf.tracking.report.plots import colour  # matplotlib is slow to import, so it waits until something is drawn.

    runs = [read_run(folder) for folder in folders]
    arms = group_into_arms(runs, labels)
    is_single = len(runs) == 1
    root = Path(os.path.commonpath([run.folder.resolve() for run in runs]))
    differing, shared = _settings_tables(arms)
    _write_page(
        output,
        "report.html",
        title=root.name or "Runs",
        about=_common_facts(runs),
        arms=arms,
        colours=[colour(index) for index in range(len(arms))],
        has_bands=len(runs) > len(arms),
        verdict=verdict,
        table=table,
        tiles=_headline_tiles(runs[0]) if is_single else [],
        overview=_headline_table(arms, runs) if not is_single and table is None else None,
        command=_command_line(runs[0]) if is_single else "",
        last_values=_final_values_table(arms, runs),
        samples=_samples(arms, root, SAMPLE_CHARACTERS // len(runs)),
        main_charts=_drawn(arms, _main_charts(runs), MAIN_CHART_INCHES),
        further_charts=_drawn(arms, _further_charts(runs), FURTHER_CHART_INCHES),
        differing=differing,
        shared=shared,
    )
    return output


def write_gradient_report(output: Path, results: Record, table: Table) -> None:
    """`results` is as in results.json."""
    from rlhf.tracking.report.plots import colour, gradient_chart

    arms = {name: arm["group_sizes"] for name, arm in results["arms"].items() if "group_sizes" in arm}
    sizes = list(results["group_sizes"])
    _write_page(
        output,
        "gradients.html",
        title=output.parent.resolve().name,
        about=[results["model"], f"{results['batches']} batches of {results['completions']} completions"],
        verdict=results["verdict"],
        table=table,
        colours={name: colour(index) for index, name in enumerate(arms)},
        charts=[
            (title, gradient_chart(arms, sizes, figure, MAIN_CHART_INCHES)) for figure, title in GRADIENT_CHARTS.items()
        ],
    )


def save_reward_plot(folders: Sequence[Path], output: Path) -> Path:
    """Reward against steps and against KL, with bands over seeds, in the format that `output`'s suffix names."""
    from rlhf.tracking.report.plots import save_reward_figure

    runs = [read_run(folder) for folder in folders]
    if not any(run.series("reward/mean") for run in runs):
        raise UserError("None of these runs has a reward to plot. Give runs of `rlhf train` that have done a step.")
    output.parent.mkdir(parents=True, exist_ok=True)
    save_reward_figure(group_into_arms(runs), output)
    return output


def _write_page(output: Path, template_name: str, **content: object) -> None:
    """Jinja escapes all that the template does not mark as safe."""

    def without_control_characters(value: object) -> str:
        return value if isinstance(value, Markup) else plain(str(value))

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=without_control_characters
    )
    environment.policies |= {"json.dumps_function": to_json, "json.dumps_kwargs": {}}
    script = _asset("report.js")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = environment.from_string(_asset(template_name))
    page = template.render(style=_asset("report.css"), script=script, script_hash=script_hash, **content)
    atomic.write_text(output, page)


def _asset(name: str) -> str:
    return (resources.files("rlhf.tracking.report") / "assets" / name).read_text(encoding="utf-8")


def _main_charts(runs: Sequence[RunHistory]) -> list[Chart]:
    """Where runs name several held-out sets, each set has its own."""
    held_out = dict.fromkeys(key for run in runs for key in _held_out_headlines(run))
    keys = ["train/loss", "train/accuracy", *held_out]
    return [*REWARD_CHARTS, *((metric_name(key, _evaluated(runs)), key, "step") for key in keys)]


def _further_charts(runs: Sequence[RunHistory]) -> list[Chart]:
    kl_coefficient_moves = any(len(set(run.series("kl/coef").values())) > 1 for run in runs)
    keys = (*FURTHER_METRICS, "kl/coef") if kl_coefficient_moves else FURTHER_METRICS
    charts = [(metric_name(key), key, "step") for key in keys]
    sources = dict.fromkeys(source for run in runs for source in run.config.get("reward") or {})
    return charts + [(f"reward source: {source}", f"reward/{source}", "step") for source in sources]


def _drawn(arms: Sequence[Arm], charts: Sequence[Chart], inches: tuple[float, float]) -> list[tuple[str, str]]:
    """The title and the SVG of each chart for which there is data."""
    from rlhf.tracking.report.plots import inline_chart

    return [(title, svg) for title, key, against in charts if (svg := inline_chart(arms, key, against, inches))]


def _samples(arms: Sequence[Arm], root: Path, budget: int) -> list[Record]:
    """The completions that the page's browser shows, for each run that has any. `budget` is each one's characters."""
    chosen = []
    for arm in arms:
        for run in arm.runs:
            folder = RunFolder(run.folder)
            evaluation = "evaluation" if any("is_training_data" in key for key in _evaluated([run])) else "held-out"
            sets = {
                "training": choose_samples(folder.rollouts, budget * 3 // 4),
                evaluation: choose_samples(folder.evals, budget // 4),
            }
            sets = {name: steps for name, steps in sets.items() if steps}
            if sets:
                place = run.folder.resolve().relative_to(root)
                name = f"{arm.label}, seed {run.config.get('seed', 0)} ({place})"
                chosen.append({"name": plain(name), "sets": sets})
    return chosen


def _common_facts(runs: Sequence[RunHistory]) -> list[str]:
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


def _command_line(run: RunHistory) -> str:
    command = hide({"command": run.command})["command"]
    return command if isinstance(command, str) else shlex.join(command)


def _headline_tiles(run: RunHistory) -> list[tuple[str, str, str]]:
    """The name, the value and a detail of each."""
    tiles = []
    for key in _headline_keys([run]):
        (first_step, first_value), *later = run.series(key).items()
        detail = f"at step {first_step}" if first_step else "before training"
        if later:
            detail = f"from {number(float(first_value))} {detail}"
        tiles.append((metric_name(key, _evaluated([run])), number(_final_value([run], key)), detail))
    memory = run.summary.get("peak_memory_gb")
    return [*tiles, ("time", duration(_seconds(run)), f"peak memory {memory:.1f} GB" if memory else "")]


def _headline_table(arms: Sequence[Arm], runs: Sequence[RunHistory]) -> Table:
    keys = _headline_keys(runs)
    rows = []
    for arm in arms:
        fewest, most = min(map(_steps, arm.runs)), max(map(_steps, arm.runs))
        steps = str(most) if fewest == most else f"{fewest} to {most}"
        values = [number(_final_value(arm.runs, key)) for key in keys]
        time = duration(fmean(map(_seconds, arm.runs)))
        rows.append([arm.label, str(len(arm.runs)), steps, *values, time])
    names = [metric_name(key, _evaluated(runs)) for key in keys]
    return ["arm", "runs", "steps", *names, "time"], rows


def _final_values_table(arms: Sequence[Arm], runs: Sequence[RunHistory]) -> Table:
    """Every metric, also those of a user's own reward or estimator, which have no chart."""
    keys = {key for run in runs for row in (*run.metrics, *run.evals) for key in row}
    rows = []
    for key in sorted(keys - {"step"}):
        name = f"{key} (on training data)" if is_on_training_data(key, keys) else key
        rows.append([name, *(number(_final_value(arm.runs, key)) for arm in arms)])
    return ["metric", *(arm.label for arm in arms)], rows


def _settings_tables(arms: Sequence[Arm]) -> tuple[Table, Table]:
    """The settings in which the arms differ, and those that they share."""
    differing, shared = [], []
    by_arm = [[settings(run) for run in arm.runs] for arm in arms]
    for key in dict.fromkeys(key for runs in by_arm for run in runs for key in run):
        # Runs that were given one label may still disagree.
        values = [" | ".join(dict.fromkeys(run.get(key, UNSET) for run in runs)) for runs in by_arm]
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
        if values := list(run.series(key).values()):
            half = max(len(values) // 2, 1)
            count = 1 if key.startswith("eval/") else min(END_STEPS, half)
            ends.append(fmean(values[-count:]))
    return fmean(ends) if ends else None


def _evaluated(runs: Sequence[RunHistory]) -> set[str]:
    """The names of the metrics in these runs' last evaluations."""
    return {key for run in runs if run.evals for key in run.evals[-1]}


def _held_out_headlines(run: RunHistory) -> list[str]:
    return for_each_set(HELD_OUT_HEADLINES[run.kind], held_out_sets(run.evals[-1] if run.evals else ()))


def _headline_keys(runs: Sequence[RunHistory]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in (*_held_out_headlines(run), *HEADLINES[run.kind]))
    logged = [key for key in keys if any(run.series(key) for run in runs)]
    return [key for key in logged if not key.endswith("grad_norm")]
