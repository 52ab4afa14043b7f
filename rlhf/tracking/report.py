"""One HTML page about any number of runs. It is a single file, and works offline."""

import base64
import hashlib
import os
import shlex
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from statistics import fmean
from typing import Any

from rlhf.errors import UserError
from rlhf.runs import atomic
from rlhf.runs.folder import RunFolder
from rlhf.runs.history import RunHistory, find_runs, read_run
from rlhf.runs.jsonl import to_json
from rlhf.tracking.arms import UNSET, Arm, group_into_arms, settings
from rlhf.tracking.console import plain
from rlhf.tracking.formatting import HEADLINES, HELD_OUT_HEADLINES, duration, metric_name, number
from rlhf.tracking.samples import choose_samples
from rlhf.types import Record

__all__ = ["PLOT_SUFFIXES", "find_runs", "save_reward_plot", "write_report"]

Table = tuple[list[str], list[list[str]]]

SAMPLE_CHARACTERS = 4_000_000
END_STEPS = 5
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
MAIN_CHARTS = (
    ("reward/mean", "step", "reward"),
    ("eval/reward/mean", "step", "held-out reward"),
    ("reward/mean", "time", "reward against time"),
    ("reward/mean", "kl/mean", "reward against KL"),
    *((key, "step", metric_name(key)) for key in ("train/loss", "eval/loss", "train/accuracy", "eval/accuracy")),
)
FURTHER_CHARTS = (
    "kl/mean",
    "policy/entropy",
    "completion/length",
    "completion/truncated",
    "batch/equal_groups",
    "policy/clip_fraction",
    "policy/grad_norm",
    "train/grad_norm",
    "critic/explained_variance",
    "time/step",
    "speed/sampled_tokens_per_second",
    "speed/trained_tokens_per_second",
)


def write_report(
    folders: Sequence[Path],
    output: Path,
    *,
    labels: Sequence[str] | None = None,
    table: Table | None = None,
    verdict: str | None = None,
) -> Path:
    """`labels` has one for each folder. `table` (headers and rows) and `verdict` are a study's results."""
    from rlhf.tracking.plots import colour

    arms = group_into_arms([read_run(folder) for folder in folders], labels)
    runs = [run for arm in arms for run in arm.runs]
    root = Path(os.path.commonpath([run.folder.resolve() for run in runs]))
    page = _render(
        title=root.name or "Runs",
        about=_about(arms),
        arms=arms,
        colours=[colour(index) for index in range(len(arms))],
        has_bands=len(runs) > len(arms),
        verdict=verdict,
        table=table,
        tiles=_tiles(runs[0]) if len(runs) == 1 else [],
        overview=_overview(arms) if len(runs) > 1 and table is None else None,
        command=_command(runs[0]) if len(runs) == 1 else "",
        last_values=_last_values(arms),
        samples=_samples(arms, root),
        **_charts(arms),
        **_settings(arms),
    )
    try:
        atomic.write_text(output, page)
    except OSError as error:
        raise UserError(f"Could not write {output}: {error.strerror}. Choose another file.") from error
    return output


def save_reward_plot(folders: Sequence[Path], output: Path, labels: Sequence[str] | None = None) -> Path:
    """Reward against steps and against KL, with bands over seeds, in the format that `output`'s suffix names."""
    from rlhf.tracking.plots import save_reward_figure

    if output.suffix.lower() not in PLOT_SUFFIXES:
        raise UserError(f"Cannot save a plot as {output}. End its name with .png, .svg or .pdf.")
    runs = [read_run(folder) for folder in folders]
    if not any(run.series("reward/mean") for run in runs):
        raise UserError("None of these runs has a reward to plot. Give runs of `rlhf train` that have done a step.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        save_reward_figure(group_into_arms(runs, labels), output)
    except OSError as error:
        raise UserError(f"Could not write {output}: {error.strerror}. Choose another file.") from error
    return output


def _render(samples: list[Record], **content: Any) -> str:
    import jinja2
    from markupsafe import Markup

    def asset(name: str) -> str:
        return (resources.files("rlhf.tracking") / "assets" / name).read_text(encoding="utf-8")

    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else plain(str(value)),
    )
    script = asset("report.js")
    return environment.from_string(asset("report.html")).render(
        style=Markup(asset("report.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        samples=Markup(to_json(samples).replace("<", "\\u003c")) if samples else None,
        **content,
    )


def _about(arms: Sequence[Arm]) -> list[str]:
    runs = [run for arm in arms for run in arm.runs]
    facts = []
    for key in ("command", "algo.name", "model.name", "task"):
        values = {settings(run).get(key, "null") for run in runs}
        if len(values) == 1 and (value := values.pop()) != "null":
            facts.append({"command": f"rlhf {value}", "task": f"task {value}"}.get(key, value))
    if len(runs) > 1:
        return [*facts, f"{len(runs)} runs"]
    return [*facts, f"seed {runs[0].config.get('seed', 0)}", f"{_steps(runs[0])} steps"]


def _command(run: RunHistory) -> str:
    return run.command if isinstance(run.command, str) else shlex.join(run.command)


def _steps(run: RunHistory) -> int:
    return run.metrics[-1]["step"] if run.metrics else 0


def _seconds(run: RunHistory) -> float:
    """A summary from before a resume is out of date."""
    if run.summary.get("steps") == _steps(run) and run.summary.get("seconds"):
        return run.summary["seconds"]
    return sum(run.series("time/step").values())


def _start_and_end(runs: Sequence[RunHistory], key: str) -> tuple[float, float] | tuple[None, None]:
    """Means over the runs. One training step is noisy, so the end is the mean of the last few."""
    series = [list(values.values()) for run in runs if (values := run.series(key))]
    if not series:
        return None, None
    counts = [1 if key.startswith("eval/") else min(END_STEPS, max(len(values) // 2, 1)) for values in series]
    ends = [fmean(values[-count:]) for values, count in zip(series, counts, strict=True)]
    return fmean(values[0] for values in series), fmean(ends)


def _headline_keys(runs: Sequence[RunHistory]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in (*HELD_OUT_HEADLINES[run.kind], *HEADLINES[run.kind]))
    return [key for key in keys if not key.endswith("grad_norm") and any(run.series(key) for run in runs)]


def _tiles(run: RunHistory) -> list[tuple[str, str, str]]:
    tiles = []
    for key in _headline_keys([run]):
        start, end = _start_and_end([run], key)
        first_step, *later_steps = run.series(key)
        origin = f"at step {first_step}" if first_step else "before training"
        tiles.append((metric_name(key), number(end), f"from {number(start)} {origin}" if later_steps else origin))
    memory = run.summary.get("peak_memory_gb")
    return [*tiles, ("time", duration(_seconds(run)), f"peak memory {memory:.1f} GB" if memory else "")]


def _overview(arms: Sequence[Arm]) -> Table:
    keys = _headline_keys([run for arm in arms for run in arm.runs])
    rows = []
    for arm in arms:
        steps = sorted(map(_steps, arm.runs))
        span = " to ".join(map(str, dict.fromkeys((steps[0], steps[-1]))))
        ends = [number(_start_and_end(arm.runs, key)[1]) for key in keys]
        rows.append([arm.label, str(len(arm.runs)), span, *ends, duration(fmean(map(_seconds, arm.runs)))])
    return ["arm", "runs", "steps", *map(metric_name, keys), "time"], rows


def _last_values(arms: Sequence[Arm]) -> Table:
    """Every metric, also those of a user's own reward or estimator, which have no chart."""
    keys = {key for arm in arms for run in arm.runs for row in (*run.metrics, *run.evals) for key in row} - {"step"}
    rows = [[key, *(number(_start_and_end(arm.runs, key)[1]) for arm in arms)] for key in sorted(keys)]
    return ["metric", *(arm.label for arm in arms)], rows


def _charts(arms: Sequence[Arm]) -> dict[str, list[tuple[str, str]]]:
    from rlhf.tracking.plots import inline_chart

    def drawn(charts: Sequence[tuple[str, str, str]], size: tuple[float, float]) -> list[tuple[str, str]]:
        return [(title, svg) for key, against, title in charts if (svg := inline_chart(arms, key, against, size))]

    runs = [run for arm in arms for run in arm.runs]
    adaptive_kl = any(len(set(run.series("kl/coef").values())) > 1 for run in runs)
    further = [(key, "step", metric_name(key)) for key in (*FURTHER_CHARTS, *["kl/coef"] * adaptive_kl)]
    sources = dict.fromkeys(source for run in runs for source in run.config.get("reward") or {})
    further += [(f"reward/{source}", "step", f"reward source: {source}") for source in sources]
    return {"main_charts": drawn(MAIN_CHARTS, (5.8, 2.7)), "further_charts": drawn(further, (3.75, 2.0))}


def _settings(arms: Sequence[Arm]) -> dict[str, Table]:
    keys = dict.fromkeys(key for arm in arms for key in arm.settings)
    values = {key: [arm.settings.get(key, UNSET) for arm in arms] for key in keys}
    differing = [[key, *row] for key, row in values.items() if len(set(row)) > 1]
    shared = [[key, row[0]] for key, row in values.items() if len(set(row)) == 1 and key != "command"]
    return {"differing": (["key", *(arm.label for arm in arms)], differing), "shared": (["key", "value"], shared)}


def _samples(arms: Sequence[Arm], root: Path) -> list[Record]:
    budget = SAMPLE_CHARACTERS // sum(len(arm.runs) for arm in arms)
    chosen = []
    for arm in arms:
        for run in arm.runs:
            sets = {
                "training": choose_samples(RunFolder(run.folder).rollouts, budget * 3 // 4),
                "held-out": choose_samples(RunFolder(run.folder).evals, budget // 4),
            }
            name = f"{arm.label}, seed {run.config.get('seed', 0)} ({run.folder.resolve().relative_to(root)})"
            if any(sets.values()):
                chosen.append({"name": plain(name), "sets": {key: steps for key, steps in sets.items() if steps}})
    return chosen
