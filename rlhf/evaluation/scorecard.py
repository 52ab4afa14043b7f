"""The scorecard of `rlhf eval`: each metric with its interval over prompts."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean

from rlhf.config.schema.rollout import SamplingConfig
from rlhf.evaluation.intervals import mean_interval, mean_or_none, pass_at, rate_interval
from rlhf.rollout.records import episode_metrics
from rlhf.tracking.console import print_table
from rlhf.tracking.formatting import metric_name, number, prompt_text, shorten
from rlhf.types import Group, Record, Score, ScoredGroups

logger = logging.getLogger(__name__)

ROLES = ("model", "against")
SHARES = (
    "pass@",
    "completion/truncated",
    "unscored",
    "win_rate",
    "episode/cut_turns",
    "episode/max_turns",
    "episode/env_errors",
)
HIDDEN_IF_ZERO = ("unscored", "episode/cut_turns", "episode/env_errors", "tools/calls", "tools/errors")
EXAMPLES = 3
EXAMPLE_CHARACTERS = 400

Series = dict[str, list[float | None]]
"""By metric, its value on each prompt. None where no completion has one."""


def scorecard(results: Sequence[ScoredGroups], kl: Sequence[float] | None, pass_score: float) -> Record:
    """`results` has one model's groups, or two models' on the same prompts."""
    series = [_series(scored, pass_score) for scored in results]
    prompts = [(group.prompt.text, group.seed) for group, _ in results[0]]  # A seed makes another task of a prompt.
    if len(set(prompts)) < len(prompts):
        logger.info(
            "The %d rows hold %d different prompts, and intervals count those.", len(prompts), len(set(prompts))
        )
    summary: Record = {}
    for role, metrics in zip(ROLES, series, strict=False):
        summary[role] = {name: _estimate(prompts, values, name.startswith(SHARES)) for name, values in metrics.items()}
    if len(series) == 2:
        gaps = {
            name: [None if a is None or b is None else a - b for a, b in zip(values, series[1][name], strict=True)]
            for name, values in series[0].items()
        }
        won = [None if gap is None else _win(gap) for gap in gaps["reward/mean"]]
        summary["difference"] = {name: _estimate(prompts, values) for name, values in gaps.items()}
        summary |= {
            "win_rate": _estimate(prompts, won, is_share=True),
            "kl": _estimate(prompts, kl or [None] * len(prompts)),
        }
    return summary


def _win(gap: float) -> float:
    """A tie counts half."""
    return 0.5 if abs(gap) < 1e-9 else float(gap > 0)


def _series(scored: ScoredGroups, pass_score: float) -> Series:
    series: Series = defaultdict(list)
    for group, scores in scored:
        for name, value in _prompt_metrics(group, scores, pass_score).items():
            series[name].append(value)
    return series


def _prompt_metrics(group: Group, scores: list[Score], pass_score: float) -> dict[str, float | None]:
    samples = len(scores)
    earned = [score.total for score in scores if score.total is not None and not score.failed]
    passed = sum(total >= pass_score - 1e-9 for total in earned)
    sizes = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return {
        "reward/mean": mean_or_none([score.total for score in scores]),
        **{f"reward/{name}": mean_or_none([one.by_source[name] for one in scores]) for name in scores[0].by_source},
        **{f"pass@{k}": pass_at(k, samples, passed) for k in sizes},
        "completion/length": fmean(one.length for one in group.episodes),
        "completion/truncated": fmean(one.finish_reason == "length" for one in group.episodes),
        "unscored": fmean(score.total is None for score in scores),
        **episode_metrics(group.episodes),
    }


def _estimate(
    prompts: Sequence[Hashable], values: Sequence[float | None], is_share: bool = False
) -> dict[str, float | None]:
    by_prompt = defaultdict(list)  # A file of pairs or of answers repeats its prompts.
    for prompt, value in zip(prompts, values, strict=True):
        if value is not None:
            by_prompt[prompt].append(value)
    # Equal values would give Student's interval no width, however few they are. A share's is never that sure.
    low, high = (rate_interval if is_share else mean_interval)(list(by_prompt.values())) or (None, None)
    return {"mean": mean_or_none(values), "low": low, "high": high}


def sampling_summary(rollout: SamplingConfig) -> Record:
    is_narrowed = rollout.is_greedy or rollout.top_p < 1 or rollout.top_k or rollout.min_p
    return {"temperature": rollout.temperature, "is_narrowed": bool(is_narrowed)}


def show_examples(results: Sequence[ScoredGroups]) -> None:
    """The first few prompts, so that nothing is picked for looking good."""
    rows = []
    for answers in zip(*(scored[:EXAMPLES] for scored in results), strict=True):
        first_group, _ = answers[0]
        row = [shorten(prompt_text(first_group.episodes[0].prompt.raw), EXAMPLE_CHARACTERS)]
        for group, scores in answers:
            text = shorten(group.episodes[0].text.strip(), EXAMPLE_CHARACTERS)
            row.append(f"({number(scores[0].total)}) {text}")
        rows.append(row)
    print_table("The first answers, with their scores", ["prompt", *ROLES[: len(results)]], rows)


def show_scorecard(summary: Record, confidence: float, held_out_set: str) -> None:
    columns = [column for column in (*ROLES, "difference") if column in summary]
    rows = []
    for name in summary["model"]:
        estimates = [summary[column][name] for column in columns]
        if name in HIDDEN_IF_ZERO and not any(estimate["mean"] for estimate in estimates):
            continue
        rows.append([metric_name(name), *map(_with_interval, estimates)])
    if "difference" in summary:
        rows.append(["win rate", "", "", _with_interval(summary["win_rate"])])
        # Only samples of the whole distribution estimate a KL.
        rows.append(["log-ratio" if summary["is_narrowed"] else "KL", "", "", _with_interval(summary["kl"])])
    corner = "on training data" if summary["is_training_data"] else ""
    print_table(_title(summary, confidence, held_out_set), [corner, *columns], rows)


def _title(summary: Record, confidence: float, held_out_set: str) -> str:
    models = " against ".join(name for name in summary["names"].values() if name)
    models += f", on {held_out_set}" if held_out_set else ""
    sampling = "greedy"
    if summary["temperature"]:
        sampling = f"{summary['samples']} sampled at temperature {summary['temperature']:g}"
    prompts = f"{summary['prompts']} prompts"
    if summary["is_training_data"]:
        prompts += " of the training data (for held-out figures, give other prompts in data.eval)"
    elif summary["left_out"]:
        prompts += f" (and {summary['left_out']} left out, which were trained on)"
    if summary.get("is_overlap_unchecked"):
        prompts += " (not checked for overlap with the training data)"
    return (
        f"{models}\n{prompts}, {sampling}; "
        f"{confidence:.0%} intervals over prompts; a score of {summary['pass_score']:g} or more passes"
    )


def _with_interval(estimate: dict[str, float | None]) -> str:
    bounds = "" if estimate["low"] is None else f" [{number(estimate['low'])}, {number(estimate['high'])}]"
    return number(estimate["mean"]) + bounds
