"""The record of each episode, as a run's files hold it."""

from rlhf.data.prompt_format import split_started_reply
from rlhf.types import Episode, Group, Record, Score, ScoredGroups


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
