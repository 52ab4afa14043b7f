"""What each arm of a study spends to reach the held-out score at which the first arm ends."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate

import numpy as np

from rlhf.runs.logs import RunHistory
from rlhf.tracking.formatting import Table, duration, number
from rlhf.tracking.intervals import CONFIDENCE, interval
from rlhf.types import Record

Curve = Sequence[tuple[float, float]]
"""For each evaluation of a run, what the run had spent by then, and its score."""


def tokens_spent(run: RunHistory) -> dict[int, float]:
    return run.series("sampled_tokens")


def seconds_spent(run: RunHistory) -> dict[int, float]:
    """In the steps alone, without loading, evaluations and checkpoints."""
    seconds = run.series("time/step")
    return dict(zip(seconds, accumulate(seconds.values()), strict=True))


COSTS = {"tokens": tokens_spent, "seconds": seconds_spent}


def curve_of(scores: Mapping[int, float], spent: Mapping[int, float]) -> Curve:
    """Both are by step."""
    spent = {0: 0.0, **spent}
    return [(spent[step], score) for step, score in scores.items() if step in spent]


def rising_mean(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """The costs and scores of the nearest curve to the seeds' mean that never falls, so a lucky peak counts little.

    Seeds are averaged at each evaluation. At equal costs, the mean would end only with the dearest seed.
    """
    from scipy.optimize import isotonic_regression  # It is slow to import.

    points = max(map(len, curves))
    padded = [np.pad(curve, ((0, points - len(curve)), (0, 0)), mode="edge") for curve in curves]
    costs, scores = np.mean(padded, axis=0).T
    return costs, isotonic_regression(scores).x


def final_score(curves: Sequence[Curve]) -> float:
    return float(rising_mean(curves)[1][-1])


def cost_to_reach(score: float, curves: Sequence[Curve]) -> float | None:
    """On the line between the last evaluation below the score and the next. None if there is no next."""
    costs, scores = rising_mean(curves)
    after = int(np.searchsorted(scores, score - 1e-12))
    if after == len(scores):
        return None
    between = slice(max(after - 1, 0), after + 1)
    return float(np.interp(score, scores[between], costs[between]))


@dataclass(frozen=True)
class Saving:
    cost: float | None
    """None if the arm does not get there."""
    ratio: float | None
    """The baseline's cost over this one."""
    interval: tuple[float, float] | None

    @classmethod
    def of(cls, baseline: Sequence[Curve], arm: Sequence[Curve]) -> "Saving":
        """Both have a curve for each seed. The interval is the jackknife's over seeds, on the ratio's logarithm."""
        cost, ratio, seeds = cost_to_reach(final_score(baseline), arm), _ratio(baseline, arm), len(arm)
        if ratio is None or seeds < 2:
            return cls(cost, ratio, None)
        others = [[seed for seed in range(seeds) if seed != left_out] for left_out in range(seeds)]
        ratios = [_ratio([baseline[seed] for seed in kept], [arm[seed] for seed in kept]) for kept in others]
        spread = None if None in ratios else interval([(seeds - 1) * math.log(one) for one in ratios if one])
        if spread is None:
            return cls(cost, ratio, None)
        margin = math.exp((spread[1] - spread[0]) / 2)
        return cls(cost, ratio, (ratio / margin, ratio * margin))

    def __str__(self) -> str:
        if self.ratio is None:
            return "-"
        bounds = f" ({self.interval[0]:.2f} to {self.interval[1]:.2f})" if self.interval else ""
        return f"{self.ratio:.2f}{bounds}"


def _ratio(baseline: Sequence[Curve], arm: Sequence[Curve]) -> float | None:
    score = final_score(baseline)
    theirs, own = cost_to_reach(score, baseline), cost_to_reach(score, arm)
    return theirs / own if theirs and own else None


class Race:
    def __init__(self, curves: Mapping[str, Mapping[str, Sequence[Curve]]]) -> None:
        """`curves` are by arm and then by cost. The first arm is the baseline."""
        self.baseline = next(iter(curves))
        first = curves[self.baseline]
        self.score = final_score(first["tokens"])
        self.savings = {arm: {cost: Saving.of(first[cost], own[cost]) for cost in own} for arm, own in curves.items()}

    @classmethod
    def of(
        cls, runs: Mapping[str, Sequence[RunHistory]], scores_of: Callable[[RunHistory], dict[int, float]]
    ) -> "Race | None":
        """None unless there are two arms, every run has a curve with a middle, and the first arm has learned."""
        curves = {
            arm: {cost: [curve_of(scores_of(run), spent(run)) for run in own] for cost, spent in COSTS.items()}
            for arm, own in runs.items()
        }
        points = [len(curve) for by_cost in curves.values() for seeds in by_cost.values() for curve in seeds]
        if len(runs) < 2 or min(points) < 3:
            return None
        race = cls(curves)
        return race if race.savings[race.baseline]["tokens"].cost else None

    def record(self) -> Record:
        arms = {arm: {cost: asdict(saving) for cost, saving in own.items()} for arm, own in self.savings.items()}
        return {"baseline": self.baseline, "score": self.score, "arms": arms}

    def title(self) -> str:
        return f"To reach {number(self.score)}, where {self.baseline} ends, with {CONFIDENCE:.0%} intervals"

    def table(self) -> Table:
        rows = []
        for arm, own in self.savings.items():
            tokens, seconds = own["tokens"], own["seconds"]
            fewer, sooner = ("", "") if arm == self.baseline else (str(tokens), str(seconds))
            count = "not reached" if tokens.cost is None else f"{tokens.cost:,.0f}"
            rows.append([arm, count, fewer, duration(seconds.cost), sooner])
        return ["arm", "sampled tokens", "times fewer", "time in steps", "times sooner"], rows
