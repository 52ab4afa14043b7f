"""What is logged about a batch: its metrics, and a record of each completion."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from statistics import fmean, pstdev
from typing import Any

from rlhf.algo.estimation import explained_variance
from rlhf.training.batch import Experience
from rlhf.types import Group, Score, ScoredGroups


def scores_differ(scores: Sequence[Score]) -> bool:
    return len({(score.total, *(score.per_token or ())) for score in scores if score.total is not None}) > 1


def rollout_metrics(scored: ScoredGroups) -> dict[str, float]:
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


def experience_metrics(experience: Experience) -> dict[str, float]:
    batch, trained, metrics = experience.batch, experience.trained, {}
    if batch.ref is not None and trained.any():
        metrics["kl/mean"] = float((batch.old - batch.ref)[trained].double().sum() / experience.scored.sum())
    if batch.values is not None and experience.returns is not None:
        metrics["critic/explained_variance"] = explained_variance(batch.values, experience.returns, trained)
    return metrics


def records(scored: ScoredGroups) -> list[dict[str, Any]]:
    return [_record(group, index, score) for group, scores in scored for index, score in enumerate(scores)]


def _record(group: Group, index: int, score: Score) -> dict[str, Any]:
    completion = group.completions[index]
    return {
        "group": group.draw,
        "prompt": group.prompt.raw,
        "completion": completion.text,
        "finish_reason": completion.finish_reason,
        "score": score.total,
        "rewards": score.by_source,
    } | ({"token_rewards": score.per_token} if score.per_token else {})


def token_details(experience: Experience, tokenizer: Any) -> list[dict[str, Any]]:
    """For `log.tokens`: all that it takes to recompute the step."""
    batch, anchor = experience.batch, tokenizer.encode("a", add_special_tokens=False)

    @cache
    def piece(token: int) -> str:  # Decoded alone, a token may lose its leading space.
        return tokenizer.decode([*anchor, token]).removeprefix(tokenizer.decode(anchor))

    tensors = {
        "logprobs": batch.old,
        "ref_logprobs": batch.ref,
        "values": batch.values,
        "advantages": experience.advantages,
    }
    if batch.old is not batch.sampled:
        tensors["sampler_logprobs"] = batch.sampled
    return [
        {
            "prompt_ids": group.prompt.ids,
            "completion_ids": completion.ids,
            "tokens": [piece(token) for token in completion.ids],
            **{
                name: values[row, : len(completion.ids)].tolist()
                for name, values in tensors.items()
                if values is not None
            },
        }
        for row, (group, completion) in enumerate(batch.rows)
    ]
