"""What a run's files hold about scored groups: a record of each episode, and their metrics."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev

import numpy as np

from rlhf.data.prompt_format import split_started_reply
from rlhf.types import Episode, Group, Metrics, Record, Score, ScoredGroups


def completion_records(scored: ScoredGroups) -> list[Record]:
    return [
        _record(group, episode, score)
        for group, scores in scored
        for episode, score in zip(group.episodes, scores, strict=True)
    ]


def join_records(by_set: dict[str, list[Record]]) -> list[Record]:
    """The records of several held-out sets, each marked with its set. No two sets share a group's number."""
    if "" in by_set:
        return by_set[""]
    joined: list[Record] = []
    for name, records in by_set.items():
        first_group = joined[-1]["group"] + 1 if joined else 0
        joined += [record | {"group": first_group + record["group"], "set": name} for record in records]
    return joined


def _record(group: Group, episode: Episode, score: Score) -> Record:
    record: Record = {
        "group": group.draw,
        "prompt": episode.prompt.raw,
        "completion": episode.text,
        "finish_reason": episode.finish_reason,
        "score": score.total,
        "rewards": score.by_source,
    }
    if score.failed:
        record["failed"] = True
    if score.per_token:
        record["token_rewards"] = episode.aligned(score.per_token)
    return record | _conversation(group, episode) if episode.has_environment else record


def _conversation(group: Group, episode: Episode) -> Record:
    assert episode.messages is not None
    asked, _ = split_started_reply(episode.prompt.content)
    record: Record = {
        "messages": [*asked, *episode.messages],
        "prompt_messages": len(asked),
        "turns": len(episode.turns),
        "tool_calls": episode.tool_calls,
        "tool_errors": episode.tool_errors,
    }
    if group.seed is not None:
        record |= {"seed": group.seed, "turn_rewards": [turn.reward for turn in episode.turns]}
    if episode.failure:
        record["error"] = episode.failure
    return record


def scores_differ(scores: Sequence[Score]) -> bool:
    return len({(score.total, *(score.per_token or ())) for score in scores if score.total is not None}) > 1


def rollout_metrics(scored: ScoredGroups) -> Metrics:
    """Means over the episodes that have a value. A figure that none has is left out."""
    episodes = [episode for group, _ in scored for episode in group.episodes]
    series: dict[str, list[float]] = defaultdict(list)
    for score in (score for _, scores in scored for score in scores):
        sources = {f"reward/{name}": value for name, value in score.by_source.items()}
        for name, value in {"reward/mean": score.total, **sources, **score.extras}.items():
            if value is not None:
                series[name].append(value)
    tokens = sum(episode.length for episode in episodes)
    entropy = sum(turn.completion.entropy for episode in episodes for turn in episode.turns)
    metrics = {name: fmean(values) for name, values in series.items()} | {
        "policy/entropy": entropy / max(tokens, 1),
        "completion/length": tokens / len(episodes),
        "completion/truncated": fmean(episode.finish_reason == "length" for episode in episodes),
        "batch/unscored": 1 - len(series["reward/mean"]) / len(episodes),
    }
    if series["reward/mean"]:
        metrics["reward/std"] = pstdev(series["reward/mean"])
    pairs = np.sort(_token_pairs(episodes))
    if len(pairs):
        distinct = 1 + int(np.count_nonzero(pairs[1:] != pairs[:-1]))
        metrics["completion/variety"] = distinct / len(pairs)
    if len(episodes) > len(scored):
        metrics["batch/equal_groups"] = fmean(not scores_differ(scores) for _, scores in scored)
    return metrics | episode_metrics(episodes)


def episode_metrics(episodes: list[Episode]) -> Metrics:
    if not episodes[0].has_environment:
        return {}
    turns = [turn for episode in episodes for turn in episode.turns]
    return {
        "episode/turns": fmean(len(episode.turns) for episode in episodes),
        "episode/tokens": fmean(map(_tokens_after_prompt, episodes)),
        "episode/cut_turns": sum(turn.completion.finish_reason == "length" for turn in turns) / max(len(turns), 1),
        "episode/max_turns": fmean(episode.finish_reason == "max_turns" for episode in episodes),
        "episode/env_errors": fmean(episode.finish_reason == "env_error" for episode in episodes),
        "tools/calls": fmean(episode.tool_calls for episode in episodes),
        "tools/errors": fmean(episode.tool_errors for episode in episodes),
    }


def _token_pairs(episodes: list[Episode]) -> np.ndarray:
    """Every two tokens that the policy wrote in a row, as one number."""
    completions = [np.asarray(turn.completion.ids, np.int64) for episode in episodes for turn in episode.turns]
    pairs = [ids[:-1] * 2**32 + ids[1:] for ids in completions]
    return np.concatenate(pairs) if pairs else np.empty(0)


def _tokens_after_prompt(episode: Episode) -> int:
    """Under `env.history=template`, those that are still there at the end."""
    if not episode.turns or (last := episode.turns[-1]).context is None:
        return episode.length + sum(len(turn.observation) for turn in episode.turns)
    return len(last.context) - len(episode.prompt.ids) + len(last.completion.ids)
