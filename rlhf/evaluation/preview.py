"""The tables that `rlhf check` prints."""

import math
from statistics import median

from transformers import PreTrainedTokenizerBase

from rlhf.memory.advice import gigabytes
from rlhf.memory.estimate import RunShape
from rlhf.memory.plan import choices, first_prompts
from rlhf.rollout.prompts import BlankPrompts, Prompts
from rlhf.rollout.records import rollout_metrics, scores_differ
from rlhf.tracking.console import print_table
from rlhf.tracking.formatting import number, prompt_text, shorten
from rlhf.types import Metrics, ScoredGroups

SHOWN_GROUPS = 3
SHOWN_COMPLETIONS = 4
SHOWN_CHARACTERS = 300
ENDINGS = {"stop": "ended", "length": "cut", "max_turns": "out of turns", "env_error": "failed"}


def show_first_prompt(prompts: Prompts) -> None:
    first = prompts.training.draw(0, 1)[0]
    last_tokens = " ".join(repr(prompts.tokenizer.decode([token])) for token in first.ids[-6:])
    print_table(None, ["The first prompt, exactly as the model will see it"], [[first.text]])
    columns = [(f"column {name}", shorten(repr(value), SHOWN_CHARACTERS)) for name, value in first.columns.items()]
    print_table(None, ["About that prompt", ""], [("last tokens", last_tokens), *columns])


def show_prompt_lengths(prompts: Prompts) -> None:
    rows = []
    for name, data in (("training", prompts.data.train), ("held out", prompts.data.eval)):
        if data and not isinstance(data, BlankPrompts):
            lengths = [len(ids) for ids in first_prompts(data)]
            rows.append(
                (name, len(data), data.dropped, len(lengths), min(lengths), round(median(lengths)), max(lengths))
            )
    title = f"Prompt lengths in tokens (the limit is {prompts.max_prompt_tokens})"
    if rows:
        print_table(title, ["prompts", "kept", "dropped", "measured", "shortest", "median", "longest"], rows)


def show_memory(run: RunShape) -> None:
    needs = run.estimate()
    rows = [
        (when, gigabytes(sum(parts.values())), _listed(parts))
        for when, parts in {"always": needs.always, **{f"+ {name}": p for name, p in needs.phases.items()}}.items()
    ]
    title = (
        f"Estimated {'GPU ' if run.is_gpu else ''}memory{' of each process' if run.processes > 1 else ''}: "
        f"{gigabytes(needs.peak)} at the peak, of {gigabytes(run.capacity)}, "
        f"with {choices(run)}"
    )
    print_table(title, ["when", "size", "of which, in GB"], rows)


def _listed(parts: dict[str, float]) -> str:
    return ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size >= 5e7)


def show_episode(scored: ScoredGroups, tokenizer: PreTrainedTokenizerBase) -> None:
    """The one that did most, token for token, with what is trained and what is only read."""
    played = [episode for group, _ in scored for episode in group.episodes if episode.turns]
    if not played:
        return
    episode = max(played, key=lambda one: (not one.failure, one.tool_calls > one.tool_errors, len(one.turns)))

    def row(part: str, ids: list[int], is_trained: bool = False, reward: float | None = None) -> list[object]:
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False).replace("\n", "\\n\n")
        return [part, len(ids), "trained" if is_trained else "not trained", number(reward), text]

    rows = [row("prompt", episode.prompt.ids)]
    for count, turn in enumerate(episode.turns, start=1):
        if turn.context and count > 1:
            rows.append(row("whole history", turn.context))
        elif turn.observation:
            rows.append(row("observation", turn.observation))
        rows.append(row(f"turn {count}", list(turn.completion.ids), is_trained=True, reward=turn.reward))
    title = f"One episode, exactly as the model saw and wrote it. Its finish_reason is {episode.finish_reason}."
    print_table(title, ["part", "tokens", "", "reward", "text"], rows)


def show_groups(scored: ScoredGroups) -> None:
    """Groups whose rewards differ come first: they show what the model will be pushed towards."""
    for group, scores in sorted(scored, key=lambda group: not scores_differ(group[1]))[:SHOWN_GROUPS]:
        ranked = sorted(
            zip(group.episodes, scores, strict=True),
            key=lambda row: math.inf if row[1].total is None else -row[1].total,
        )
        if len(ranked) > SHOWN_COMPLETIONS:
            del ranked[SHOWN_COMPLETIONS // 2 : -SHOWN_COMPLETIONS // 2]
        rows = [
            (
                repr(shorten(episode.text, SHOWN_CHARACTERS)),
                ENDINGS[episode.finish_reason],
                *map(number, (score.total, *score.by_source.values())),
            )
            for episode, score in ranked
        ]
        title = f"Prompt: {shorten(prompt_text(group.episodes[0].prompt.raw), SHOWN_CHARACTERS)!r}"
        if "answer" in group.prompt.columns:
            title += f"  Answer: {shorten(repr(group.prompt.columns['answer']), SHOWN_CHARACTERS // 3)}"
        print_table(title, ["best and worst completions", "", "score", *scores[0].by_source], rows)


def show_metrics(title: str, scored: ScoredGroups, further: Metrics | None = None) -> None:
    metrics, sources = rollout_metrics(scored) | (further or {}), scored[0][1][0].by_source
    shares = {
        "batch/equal_groups": "groups whose rewards are all equal",
        "completion/truncated": "completions cut at the limit",
        "batch/unscored": "completions without a score",
        "episode/cut_turns": "turns cut at the limit",
        "episode/max_turns": "episodes that ran out of turns",
        "episode/env_errors": "episodes whose environment failed",
    }
    counts = {
        "completion/length": "tokens in a completion",
        "episode/turns": "turns in an episode",
        "tools/calls": "tool calls in an episode",
        "tools/errors": "tool errors in an episode",
    }
    rows = [
        ("reward, mean", number(metrics.get("reward/mean"))),
        ("reward, standard deviation", number(metrics.get("reward/std"))),
        *((f"reward.{name}, mean", number(metrics.get(f"reward/{name}"))) for name in sources),
        *((meaning, f"{metrics[name]:.0%}") for name, meaning in shares.items() if name in metrics),
        *((f"{meaning}, mean", f"{metrics[name]:.1f}") for name, meaning in counts.items() if name in metrics),
    ]
    if "teacher/kl" in metrics:
        rows.append(("KL to the teacher, nats in a completion", number(metrics["teacher/kl"])))
    if "policy/logprob_gap" in metrics:
        rows.append(("largest sampler-trainer gap in a log-probability", f"{metrics['policy/logprob_gap']:.1e}"))
    print_table(None, [title, ""], rows)
