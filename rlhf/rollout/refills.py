"""A group whose scores are all equal teaches nothing. With `rollout.max_refills`, new draws replace such groups."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from rlhf.config.schema.limits import MAX_FRUITLESS_REFILLS
from rlhf.rollout.collector import Rollout
from rlhf.rollout.metrics import rollout_metrics, scores_differ
from rlhf.runtime.out_of_memory import Phases
from rlhf.types import Group, Metrics, ScoredGroups

FAULT_METRICS = ("episode/env_errors", "tools/calls", "tools/errors")


def sample_with_refills(sample: Callable[[int], Rollout], max_refills: int, phases: Phases) -> Rollout:
    """`sample` takes the number of its first draw, and samples one step's worth of prompts."""
    with phases("rollout"):
        first = sample(0)
    if not max_refills:
        return replace(first, metrics=first.metrics | _speed(first.groups, phases))

    wanted, refills, seconds = len(first.groups), 0, Counter(first.metrics)
    with phases("reward"):
        drawn: ScoredGroups = first.await_scores()
    while refills < max_refills and _wants_more(drawn, wanted):
        refills += 1
        with phases("rollout"):
            more = sample(refills * wanted)
        seconds.update(more.metrics)
        with phases("reward"):
            drawn += more.await_scores()

    metrics = dict(seconds) | _speed([group for group, _ in drawn], phases) | {"batch/refills": refills}
    of_all = rollout_metrics(drawn)
    if "reward/mean" in of_all:
        metrics["batch/drawn_reward"] = of_all["reward/mean"]
    # A group that fails is one that gets replaced, so the kept ones would hide the faults.
    metrics |= {name: of_all[name] for name in FAULT_METRICS if name in of_all}
    kept = sorted(drawn, key=lambda pair: not scores_differ(pair[1]))[:wanted]
    return Rollout([group for group, _ in kept], lambda: kept, metrics)


def _wants_more(drawn: ScoredGroups, wanted: int) -> bool:
    """Where no group's scores ever differ, a `max_refills` that stands for no limit must not keep the step going."""
    is_mixed = [scores_differ(scores) for _, scores in drawn]
    is_hopeless = len(drawn) > MAX_FRUITLESS_REFILLS * wanted and not any(is_mixed[-MAX_FRUITLESS_REFILLS * wanted :])
    return sum(is_mixed) < wanted and not is_hopeless


def _speed(groups: list[Group], phases: Phases) -> Metrics:
    tokens = sum(episode.length for group in groups for episode in group.episodes)
    return {"speed/sampled_tokens_per_second": tokens / phases.seconds["time/rollout"]}
