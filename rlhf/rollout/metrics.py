"""What is logged about a rollout: its metrics, and a record of each completion."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev

from rlhf.types import Group, Metrics, Record, Score, ScoredGroups


def scores_differ(scores: Sequence[Score]) -> bool:
    return len({(score.total, *(score.per_token or ())) for score in scores if score.total is not None}) > 1


def rollout_metrics(scored: ScoredGroups) -> Metrics:
    """Means over the completions that have a value. A figure that none has is left out."""
    completions = [completion for group, _ in scored for completion in group.completions]
    series: dict[str, list[float]] = defaultdict(list)
    for score in (score for _, scores in scored for score in scores):
        sources = {f"reward/{name}": value for name, value in score.by_source.items()}
        for name, value in {"reward/mean": score.total, **sources, **score.extras}.items():
            if value is not None:
                series[name].append(value)
    tokens = sum(len(completion.ids) for completion in completions)
    metrics = {name: fmean(values) for name, values in series.items()} | {
        "policy/entropy": sum(completion.entropy for completion in completions) / tokens,
        "completion/length": tokens / len(completions),
        "completion/truncated": fmean(completion.finish_reason == "length" for completion in completions),
        "batch/unscored": 1 - len(series["reward/mean"]) / len(completions),
    }
    if series["reward/mean"]:
        metrics["reward/std"] = pstdev(series["reward/mean"])
    if len(completions) > len(scored):
        metrics["batch/equal_groups"] = fmean(not scores_differ(scores) for _, scores in scored)
    return metrics


def completion_records(scored: ScoredGroups) -> list[Record]:
    return [_record(group, index, score) for group, scores in scored for index, score in enumerate(scores)]


def _record(group: Group, index: int, score: Score) -> Record:
    completion = group.completions[index]
    return {
        "group": group.draw,
        "prompt": group.prompt.raw,
        "completion": completion.text,
        "finish_reason": completion.finish_reason,
        "score": score.total,
        "rewards": score.by_source,
    } | ({"token_rewards": score.per_token} if score.per_token else {})
