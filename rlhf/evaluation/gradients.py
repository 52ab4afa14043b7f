"""The results of `rlhf gradients`: each arm's figures by group size, and what they allow one to say."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rlhf.evaluation.intervals import CONFIDENCE
from rlhf.evaluation.noise import Figure
from rlhf.tracking.formatting import number
from rlhf.tracking.overview import Table
from rlhf.types import Metrics, Record

HEADERS = {
    "noise": "noise",
    "relative_noise": "relative noise",
    "alignment": "alignment",
    "batch_alignment": "one batch's alignment",
}


@dataclass(frozen=True)
class SizeResults:
    """Of the batches of one group size."""

    figures: dict[str, dict[str, Figure]]
    """By arm, for those that were measured."""
    metrics: Metrics


@dataclass(frozen=True)
class GradientResults:
    arms: list[str]
    by_size: dict[int, SizeResults]
    group_size: int
    """The config's own, which gives the headline figures."""
    completions: int
    batches: int
    unmeasured: Mapping[str, str]
    """Why, by arm."""

    def record(self) -> Record:
        return {
            "confidence": CONFIDENCE,
            "completions": self.completions,
            "batches": self.batches,
            "group_size": self.group_size,
            "verdict": self.verdict(),
            "arms": {arm: self._arm_record(arm) for arm in self.arms},
            "group_sizes": {size: results.metrics for size, results in self.by_size.items()},
        }

    def table(self, names: Sequence[str] = tuple(HEADERS)) -> Table:
        rows = []
        for size, results in self.by_size.items():
            for arm, figures in results.figures.items():
                rows.append([arm, str(size), *(_shown(figures[name]) for name in names)])
        return ["arm", "group size", *(HEADERS[name] for name in names)], rows

    def verdict(self) -> str:
        figures = self.by_size[self.group_size].figures
        notes = [f"{arm} was not measured: {reason}" for arm, reason in self.unmeasured.items()]
        if not any(own["noise"].interval and own["noise"].interval[1] < math.inf for own in figures.values()):
            finding = (
                f"{self.batches} batches of {self.completions} completions cannot tell any mean gradient from zero. "
                "Raise gradients.batches, or see with `rlhf check` whether the scores vary."
            )
            return " ".join([finding, *notes])
        kinds = {
            "less noisy": [arm for arm, own in figures.items() if _is_below(own["relative_noise"], 1)],
            "noisier": [arm for arm, own in figures.items() if _is_above(own["relative_noise"], 1)],
            "pointing elsewhere": [arm for arm, own in figures.items() if _is_below(own["alignment"], 0.999)],
        }
        found = [f"Clearly {kind}: {', '.join(arms)}." for kind, arms in kinds.items() if arms]
        opening = f"Each arm is set against the unbiased gradient, in groups of {self.group_size}."
        return " ".join([opening, *(found or ["None clearly differs."]), *notes])

    def _arm_record(self, arm: str) -> Record:
        if arm in self.unmeasured:
            return dict.fromkeys(HEADERS) | {"unmeasured": self.unmeasured[arm]}
        by_size = {
            size: _record(results.figures[arm]) for size, results in self.by_size.items() if arm in results.figures
        }
        return by_size[self.group_size] | {"group_sizes": by_size}


def _record(figures: Mapping[str, Figure]) -> Record:
    record: Record = {}
    for name, figure in figures.items():
        record |= {name: figure.value, f"{name}_interval": figure.interval}
    return record


def _is_below(figure: Figure, bound: float) -> bool:
    return figure.interval is not None and figure.interval[1] < bound - 1e-6  # Rounding is no finding.


def _is_above(figure: Figure, bound: float) -> bool:
    return figure.interval is not None and figure.interval[0] > bound + 1e-6


def _shown(figure: Figure) -> str:
    if figure.interval is None:
        return number(figure.value)
    low, high = figure.interval
    span = f"{number(low)} to {number(high)}" if math.isfinite(high) else f"at least {number(low)}"
    return span if figure.value is None else f"{number(figure.value)} ({span})"
