"""The HTML page of `rlhf gradients`."""

import math
from collections.abc import Mapping
from pathlib import Path

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter, NullLocator

from rlhf.tracking.overview import Table
from rlhf.tracking.plots import STYLE, colour, inline_axes, inline_svg
from rlhf.tracking.report import MAIN_CHART_INCHES, write_page
from rlhf.types import Record

TITLES = {
    "noise": "noise, in completions (lower is better)",
    "relative_noise": "noise over that of the unbiased gradient",
    "alignment": "alignment of the mean gradient (1 is no bias)",
    "batch_alignment": "alignment of one batch's gradient",
}
ARM_SPACING = 0.07
"""Arms stand side by side at each group size, so that their bars do not hide each other."""


def write_gradient_report(output: Path, results: Record, table: Table) -> None:
    """`results` is as in results.json."""
    arms = {name: arm["group_sizes"] for name, arm in results["arms"].items() if "group_sizes" in arm}
    sizes = list(results["group_sizes"])
    write_page(
        output,
        "gradients.html",
        title=output.parent.resolve().name,
        about=[results["model"], f"{results['batches']} batches of {results['completions']} completions"],
        verdict=results["verdict"],
        table=table,
        colours={name: colour(index) for index, name in enumerate(arms)},
        charts=[(title, _chart(arms, sizes, figure)) for figure, title in TITLES.items()],
    )


def _chart(arms: Mapping[str, Mapping[int, Record]], sizes: list[int], figure: str) -> str:
    with matplotlib.style.context(["default", STYLE]):
        axes = inline_axes(MAIN_CHART_INCHES)
        for index, by_size in enumerate(arms.values()):
            shift = (index - (len(arms) - 1) / 2) * ARM_SPACING
            points = {sizes.index(size) + shift: own for size, own in by_size.items() if own[figure] is not None}
            _draw(axes, points, figure, colour(index))
        if figure == "noise" and axes.collections:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(LogFormatter())
            axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
        axes.set_xticks(range(len(sizes)), map(str, sizes))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set(xlim=(-0.5, len(sizes) - 0.5), xlabel="group size")
        return inline_svg(axes)


def _draw(axes: Axes, points: Mapping[float, Record], figure: str, line_colour: str) -> None:
    axes.plot(list(points), [own[figure] for own in points.values()], "o-", color=line_colour, markersize=4)
    for x, own in points.items():
        interval = own[f"{figure}_interval"]
        if interval and math.isfinite(interval[1]):
            axes.vlines(x, *interval, color=line_colour, alpha=0.5)
