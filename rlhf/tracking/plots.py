"""Curves with bands over seeds, drawn by matplotlib."""

import io
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from rlhf.runs.history import RunHistory
from rlhf.tracking.arms import Arm
from rlhf.tracking.console import plain

COLOURS = ("#2f6fde", "#e8762c", "#1fa187", "#c2418f", "#8a63d2", "#b8960c", "#3aa7d9", "#d43d3d", "#6b9e2f", "#7b8494")
X_LABELS = {"step": "step", "time": "minutes of training", "kl/mean": "KL to the reference (nats per completion)"}
POINTS = 250
POINTS_AGAINST_KL = 16  # KL is noisy itself, so it takes wider windows to see a curve.
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "rlhf",
    "font.size": 9,
    "text.parse_math": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 6),
    "axes.edgecolor": "#8b93a180",
    "axes.labelcolor": "#5b6472",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.xmargin": 0.02,
    "grid.color": "#8b93a1",
    "grid.alpha": 0.2,
    "xtick.color": "#5b6472",
    "ytick.color": "#5b6472",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
}


@dataclass(frozen=True)
class Curve:
    """The mean over an arm's runs, with the lowest and the highest."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def colour(arm_index: int) -> str:
    return COLOURS[arm_index % len(COLOURS)]


def _points(run: RunHistory, key: str, against: str) -> np.ndarray:
    """[points, 3]: step, x and y."""
    ys = run.series(key)
    if against == "step":
        xs: dict[int, float] = {step: step for step in ys}
    elif against == "time":
        seconds = run.series("time/step")
        xs = {step: total / 60 for step, total in zip(seconds, itertools.accumulate(seconds.values()), strict=True)}
    else:
        xs = run.series(against)
    return np.array([(step, xs[step], y) for step, y in ys.items() if step in xs], dtype=float).reshape(-1, 3)


def curve(runs: Sequence[RunHistory], key: str, against: str = "step", limit: int = POINTS) -> Curve | None:
    """A run with more than `limit` points is averaged in windows of steps. A window counts the runs that reach it."""
    tables = [table for run in runs if len(table := _points(run, key, against))]
    if not tables:
        return None
    last_step = max(table[:, 0].max() for table in tables)
    width = math.ceil(last_step / limit) if max(map(len, tables)) > limit else 1
    windows = [np.ceil(table[:, 0] / width) for table in tables]
    occupied = np.unique(np.concatenate(windows))
    means = np.full((2, len(tables), len(occupied)), np.nan)
    for run, (table, window) in enumerate(zip(tables, windows, strict=True)):
        own, index, counts = np.unique(window, return_inverse=True, return_counts=True)
        for axis in range(2):
            means[axis, run, np.searchsorted(occupied, own)] = np.bincount(index, table[:, axis + 1]) / counts
    x = np.nanmean(means[0], axis=0)
    order = np.argsort(x, kind="stable")
    y = means[1][:, order]
    return Curve(x[order], np.nanmean(y, axis=0), np.nanmin(y, axis=0), np.nanmax(y, axis=0))


def _curves(arms: Sequence[Arm], key: str, against: str) -> dict[int, Curve]:
    limit = POINTS_AGAINST_KL if against == "kl/mean" else POINTS
    return {index: found for index, arm in enumerate(arms) if (found := curve(arm.runs, key, against, limit))}


def _draw(axes: Axes, curves: dict[int, Curve], against: str) -> None:
    for index, line in curves.items():
        if (line.low < line.high).any():
            axes.fill_between(line.x, line.low, line.high, color=colour(index), alpha=0.16, linewidth=0)
        marker = "o" if len(line.x) <= POINTS_AGAINST_KL else ""
        axes.plot(line.x, line.mean, color=colour(index), linewidth=1.5, marker=marker, markersize=3)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=against == "step", min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.set_xlabel(X_LABELS[against])


def inline_chart(arms: Sequence[Arm], key: str, against: str, size: tuple[float, float]) -> str | None:
    """An <svg> element, or None if no run has the metric. It holds no user's text: the page has titles and legend."""
    curves = _curves(arms, key, against)
    if not curves:
        return None
    width, height = size
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure(figsize=size)
        # Margins in inches: a layout engine would draw every chart twice.
        _draw(figure.add_axes((0.58 / width, 0.42 / height, 1 - 0.76 / width, 1 - 0.6 / height)), curves, against)
        buffer = io.StringIO()
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer, format="svg", transparent=True, metadata=no_metadata)
    svg = buffer.getvalue()
    return re.sub(r' xmlns(:xlink)?="[^"]*"| id="\w+[_.][\w.]*\d"', "", svg[svg.index("<svg") :])


def save_reward_figure(arms: Sequence[Arm], output: Path) -> None:
    """Reward against steps and, where a reference ran, against KL."""
    panels = {against: curves for against in ("step", "kl/mean") if (curves := _curves(arms, "reward/mean", against))}
    with matplotlib.style.context(["default", STYLE, {"svg.fonttype": "path", "font.size": 10}]):
        figure = Figure(figsize=(4.6 * len(panels), 3.4), layout="constrained")
        row = figure.subplots(1, len(panels), sharey=True, squeeze=False, gridspec_kw={"wspace": 0.06})[0]
        for axes, (against, curves) in zip(row, panels.items(), strict=True):
            _draw(axes, curves, against)
        row[0].set_ylabel("training reward")
        handles = [Line2D([], [], color=colour(index), linewidth=2.5) for index in range(len(arms))]
        labels = [plain(arm.label) for arm in arms]
        figure.legend(handles, labels, loc="outside upper center", ncols=min(len(arms), 4), frameon=False)
        figure.savefig(output, dpi=160)
