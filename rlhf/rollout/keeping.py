"""Which episodes `rlhf generate` keeps, and the line that each becomes. `sft`, `rm` and `dpo` read those lines."""

from typing import NamedTuple

from rlhf.chat.dialects import MEDIA_NAMES, REASONING_FIELDS
from rlhf.chat.messages import Content, as_question
from rlhf.chat.turns import default_history
from rlhf.config.schema.inference import Keep
from rlhf.data.columns.labels import WEIGHT_COLUMNS
from rlhf.data.columns.names import plain_name
from rlhf.data.prompt_format import CONTEXT_COLUMNS, split_started_reply
from rlhf.data.prompts import CONVERSATION_COLUMNS
from rlhf.types import Episode, Group, Messages, Prompt, Record, Row, Score

RENAMED = "source_"
"""Goes before the name of a row's column that would clash with the line's own, or that training would misread."""
MISREAD_COLUMNS = {
    plain_name(name)
    for names in (
        *(CONTEXT_COLUMNS[part] for part in ("system", "history", "tools")),  # They are in the prompt already.
        CONVERSATION_COLUMNS,
        REASONING_FIELDS,
        WEIGHT_COLUMNS,
        MEDIA_NAMES,
        ("completion", "chosen", "rejected", "sample", "score", "rewards"),
    )
    for name in names
}


class Candidate(NamedTuple):
    sample: int
    episode: Episode
    score: Score


def kept_lines(
    group: Group, scores: list[Score], row: Row, keep: Keep, min_score: float | None, history: str = "append"
) -> list[Record]:
    """Of equal scores, the earlier sample wins. `history` is `env.history`."""
    candidates = [
        Candidate(sample, episode, score)
        for sample, (episode, score) in enumerate(zip(group.episodes, scores, strict=True))
        if episode.finish_reason != "env_error" and not score.failed
    ]
    scored = [one for one in candidates if one.score.total is not None]
    passing = [one for one in scored if min_score is None or _total(one) >= min_score]
    if keep == "all":
        lines = [_single(one) for one in (candidates if min_score is None else passing)]
    elif not passing:
        lines = []
    elif keep == "best":
        lines = [_single(max(passing, key=_total))]
    else:
        lines = _pair(max(passing, key=_total), scored)
    episode = group.episodes[0]
    if episode.has_environment and history != default_history(has_tools=bool(episode.tools)):
        lines = [_with_history(line, history) for line in lines]
    return [_with_columns(line | {"group": group.draw}, row) for line in lines]


def _total(candidate: Candidate) -> float:
    assert candidate.score.total is not None
    return candidate.score.total


def _single(candidate: Candidate) -> Record:
    sample, episode, score = candidate
    line: Record = {**_question(episode), "completion": episode.text}
    if episode.has_environment:
        # The turns of a worked example in the prompt are not the policy's, so `sft` is not to learn them.
        asked = [one | {"weight": 0} if one["role"] == "assistant" else one for one in line["prompt"]]
        line["messages"] = [*asked, *_replies(episode)]
    if score.by_source:
        line |= {"score": score.total, "rewards": score.by_source}
    return line | {"finish_reason": episode.finish_reason, "sample": sample}


def _pair(best: Candidate, scored: list[Candidate]) -> list[Record]:
    """None if no completion is worse. An environment that ignores its seed may have set the others another task."""
    rivals = [one for one in scored if one.episode.prompt.ids == best.episode.prompt.ids]
    worst = min(rivals, key=_total)
    if _total(worst) == _total(best):
        return []
    line = _question(best.episode)
    for side, (_, episode, score) in {"chosen": best, "rejected": worst}.items():
        line[side] = _replies(episode) if episode.has_environment else episode.text
        line |= {f"{side}_score": score.total, f"{side}_finish_reason": episode.finish_reason}
    return [line]


def _question(episode: Episode) -> Record:
    if not episode.has_environment:
        return {"prompt": _as_asked(episode.prompt)}
    asked, _ = split_started_reply(episode.prompt.content)
    return {"prompt": as_question(asked)} | ({"tools": episode.tools} if episode.tools else {})


def _as_asked(prompt: Prompt) -> Content:
    """With the prompt template and the system prompt in it. The start of a reply is in the completion instead."""
    is_bare_text = isinstance(prompt.raw, str) and prompt.content == as_question(prompt.raw)
    return prompt.raw if is_bare_text else split_started_reply(prompt.content)[0]


def _replies(episode: Episode) -> Messages:
    """Up to the policy's last turn. What the environment said after that, the policy never read."""
    messages = episode.messages or []
    last = max(place for place, message in enumerate(messages) if message["role"] == "assistant")
    return messages[: last + 1]


def _with_history(line: Record, history: str) -> Record:
    """So that training on the line shows each turn what it was sampled behind."""
    column = "messages" if "messages" in line else "prompt"
    first, *others = line[column]
    return line | {column: [first | {"episode_history": history}, *others]}


def _with_columns(line: Record, row: Row) -> Record:
    taken = MISREAD_COLUMNS | set(map(plain_name, line))
    columns = {}
    for column, value in row.items():
        if column in line and line[column] == value:
            continue
        marks_a_bad_row = plain_name(column) == "label" and str(value).strip().lower() in ("true", "false")
        name = column
        if plain_name(column) in taken or marks_a_bad_row:
            while name in row:
                name = RENAMED + name
        columns[name] = value
    return line | columns
