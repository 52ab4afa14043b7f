"""Each run's training reward once it has spent as much KL, or as much time, as every other run."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from statistics import fmean

from rlhf.runs.logs import RunHistory

WINDOW = 5
"""Steps. One step's reward and KL are too noisy to read by themselves."""

Arms = Mapping[str, Sequence[RunHistory]]
Spending = Callable[[RunHistory], list[float]]


def kl_spent(run: RunHistory) -> list[float]:
    return _smoothed(list(run.series("kl/mean").values()))


def minutes_spent(run: RunHistory) -> list[float]:
    """Smoothed as the rewards are, or their lag would count against the arm with the longest steps."""
    return _smoothed([seconds / 60 for seconds in accumulate(run.series("time/step").values())])


def common_budget(spending: Spending, arms: Arms) -> float:
    """The largest that every run reaches."""
    return min(max(spending(run)) for runs in arms.values() for run in runs)


def shown_budgets(spending: Spending, arms: Arms) -> list[float]:
    """Half of the common budget, and all of it."""
    most = common_budget(spending, arms)
    # A sampled KL can stay below 0, and half of it is then more than the run reached.
    return [most / 2, most] if most > 0 else [most]


def rewards_at(budget: float, spending: Spending, arms: Arms) -> dict[str, list[float]]:
    """Each arm's, by seed."""
    return {arm: [_reward_at(budget, spending(run), run) for run in runs] for arm, runs in arms.items()}


def _reward_at(budget: float, spent: list[float], run: RunHistory) -> float:
    """On the line between the last step below the budget and the first that reaches it."""
    rewards = _smoothed(list(run.series("reward/mean").values()))
    after = next(step for step, amount in enumerate(spent) if amount >= budget)
    if after == 0:
        return rewards[0]
    before = after - 1
    share = (budget - spent[before]) / (spent[after] - spent[before])
    return rewards[before] + share * (rewards[after] - rewards[before])


def _smoothed(values: list[float]) -> list[float]:
    return [fmean(values[max(end - WINDOW, 0) : end]) for end in range(1, len(values) + 1)]
