"""The tables that `rlhf check` prints."""

import math
from statistics import median

from rlhf.memory.advice import gigabytes
from rlhf.memory.estimate import RunShape
from rlhf.memory.plan import first_prompts
from rlhf.rollout.metrics import rollout_metrics, scores_differ
from rlhf.rollout.prompts import Prompts
from rlhf.tracking.console import print_table
from rlhf.tracking.formatting import number, prompt_text, shorten
from rlhf.types import ScoredGroups

SHOWN_GROUPS = 3
SHOWN_COMPLETIONS = 4
SHOWN_CHARACTERS = 300


def show_prompts(prompts: Prompts) -> None:
    first = prompts.training.draw(0, 1)[0]
    last_tokens = " ".join(repr(prompts.tokenizer.decode([token])) for token in first.ids[-6:])
    print_table(None, ["The first prompt, exactly as the model will see it"], [[first.text]])
    columns = [(f"column {name}", shorten(repr(value), SHOWN_CHARACTERS)) for name, value in first.columns.items()]
    print_table(None, ["About that prompt", ""], [("last tokens", last_tokens), *columns])

    rows = []
    for name, data in (("training", prompts.data.train), ("held out", prompts.data.eval)):
        if data:
            lengths = [len(ids) for ids in first_prompts(data)]
            rows.append(
                (name, len(data), data.dropped, len(lengths), min(lengths), round(median(lengths)), max(lengths))
            )
    title = f"Prompt lengths in tokens (the limit is {prompts.max_prompt_tokens})"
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
        f"with train.micro_batch_tokens={run.micro_batch_tokens}"
    )
    print_table(title, ["when", "size", "of which, in GB"], rows)


def _listed(parts: dict[str, float]) -> str:
    return ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size >= 5e7)


def show_groups(scored: ScoredGroups) -> None:
    """Groups whose rewards differ come first: they show what the model will be pushed towards."""
    for group, scores in sorted(scored, key=lambda group: not scores_differ(group[1]))[:SHOWN_GROUPS]:
        ranked = sorted(
            zip(group.completions, scores, strict=True),
            key=lambda row: math.inf if row[1].total is None else -row[1].total,
        )
        if len(ranked) > SHOWN_COMPLETIONS:
            del ranked[SHOWN_COMPLETIONS // 2 : -SHOWN_COMPLETIONS // 2]
        rows = [
            (
                repr(shorten(completion.text, SHOWN_CHARACTERS)),
                "cut" if completion.finish_reason == "length" else "ended",
                *map(number, (score.total, *score.by_source.values())),
            )
            for completion, score in ranked
        ]
        title = f"Prompt: {shorten(prompt_text(group.prompt.raw), SHOWN_CHARACTERS)!r}"
        if "answer" in group.prompt.columns:
            title += f"  Answer: {shorten(repr(group.prompt.columns['answer']), SHOWN_CHARACTERS // 3)}"
        print_table(title, ["best and worst completions", "", "score", *scores[0].by_source], rows)


def show_metrics(title: str, scored: ScoredGroups, logprob_gap: float | None = None) -> None:
    metrics, sources = rollout_metrics(scored), scored[0][1][0].by_source
    shares = {
        "batch/equal_groups": "groups whose rewards are all equal",
        "completion/truncated": "completions cut at the limit",
        "batch/unscored": "completions without a score",
    }
    rows = [
        ("reward, mean", number(metrics.get("reward/mean"))),
        ("reward, standard deviation", number(metrics.get("reward/std"))),
        *((f"reward.{name}, mean", number(metrics.get(f"reward/{name}"))) for name in sources),
        *((meaning, f"{metrics[name]:.0%}") for name, meaning in shares.items() if name in metrics),
        ("tokens in a completion, mean", f"{metrics['completion/length']:.1f}"),
    ]
    if logprob_gap is not None:
        rows.append(("largest sampler-trainer gap in a log-probability", f"{logprob_gap:.1e}"))
    print_table(None, [title, ""], rows)
