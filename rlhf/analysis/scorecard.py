"""What `rlhf eval` reports: figures with intervals over prompts, on the terminal and on disk."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from rlhf.analysis.held_out import mean_interval, mean_or_none, pass_at, rate_interval
from rlhf.analysis.intervals import CONFIDENCE
from rlhf.config.build import to_dict
from rlhf.config.evaluation import EvalConfig
from rlhf.errors import UserError
from rlhf.rollout.metrics import records
from rlhf.runs.folder import new_run_dir
from rlhf.runs.logs import to_json, write_whole
from rlhf.tracking.console import print_table
from rlhf.tracking.formatting import metric_name, number, prompt_text, shorten
from rlhf.types import Group, Score, ScoredGroups

logger = logging.getLogger(__name__)

FORMAT = 1
ROLES = ("model", "against")
COMPLETIONS = ("completions.jsonl", "completions-against.jsonl")
SHARES = ("pass@", "completion/truncated", "unscored", "win_rate")
EXAMPLES, EXAMPLE_CHARACTERS = 3, 400

Series = dict[str, list[float | None]]
"""By figure, its value on each prompt. None where no completion has one."""


def check_folder(name: str | None) -> None:
    """Before any work, and without leaving anything behind."""
    folder = Path(name).expanduser() if name else Path("runs/new")
    if folder.exists() and name and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"run.dir: {folder} already exists and is not empty. Choose another folder for the results.")
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"run.dir: cannot write in {nearest}. Choose another folder for the results.")


def publish(config: EvalConfig, results: Sequence[ScoredGroups], kl: Sequence[float] | None) -> dict[str, Any]:
    summary = summarise(config, results, kl)
    _show_examples(results)
    _show_figures(summary)
    folder = Path(config.run.dir).expanduser() if config.run.dir else new_run_dir("eval")
    for name, scored in zip(COMPLETIONS, results, strict=False):
        write_whole(folder / name, "".join(to_json(record) + "\n" for record in records(scored)))
    write_whole(folder / "config.yaml", yaml.safe_dump(to_dict(config), sort_keys=False, allow_unicode=True))
    write_whole(folder / "eval.json", json.dumps(json.loads(to_json(summary)), indent=1) + "\n")
    logger.info("Figures: %s\nAnswers: %s", folder / "eval.json", folder / COMPLETIONS[0])
    return summary


def summarise(config: EvalConfig, results: Sequence[ScoredGroups], kl: Sequence[float] | None) -> dict[str, Any]:
    series = [_series(scored, config.eval.pass_score) for scored in results]
    prompts = [group.prompt.text for group, _ in results[0]]
    if len(set(prompts)) < len(prompts):
        logger.info(
            "The %d rows hold %d different prompts, and intervals count those.", len(prompts), len(set(prompts))
        )
    summary: dict[str, Any] = {
        "format": FORMAT,
        "names": dict(zip(ROLES, (config.model.name, config.against), strict=True)),
        "prompts": len(results[0]),
        "samples": config.eval.samples,
        "temperature": config.eval.temperature,
        "pass_score": config.eval.pass_score,
    }
    for role, figures in zip(ROLES, series, strict=False):
        summary[role] = {name: _estimate(prompts, values, name.startswith(SHARES)) for name, values in figures.items()}
    if len(series) == 2:
        gaps = {
            name: [None if a is None or b is None else a - b for a, b in zip(values, series[1][name], strict=True)]
            for name, values in series[0].items()
        }
        won = [None if gap is None else 0.5 if abs(gap) < 1e-9 else float(gap > 0) for gap in gaps["reward/mean"]]
        summary["difference"] = {name: _estimate(prompts, values) for name, values in gaps.items()}
        summary |= {
            "win_rate": _estimate(prompts, won, is_share=True),
            "kl": _estimate(prompts, kl or [None] * len(prompts)),
        }
    return summary


def _series(scored: ScoredGroups, pass_score: float) -> Series:
    series: Series = defaultdict(list)
    for group, scores in scored:
        for name, value in _prompt_figures(group, scores, pass_score).items():
            series[name].append(value)
    return series


def _prompt_figures(group: Group, scores: list[Score], pass_score: float) -> dict[str, float | None]:
    samples = len(scores)
    passed = sum(score.total is not None and score.total >= pass_score - 1e-9 for score in scores)
    sizes = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return {
        "reward/mean": mean_or_none([score.total for score in scores]),
        **{f"reward/{name}": mean_or_none([one.by_source[name] for one in scores]) for name in scores[0].by_source},
        **{f"pass@{k}": pass_at(k, samples, passed) for k in sizes},
        "completion/length": fmean(len(one.ids) for one in group.completions),
        "completion/truncated": fmean(one.finish_reason == "length" for one in group.completions),
        "unscored": fmean(score.total is None for score in scores),
    }


def _estimate(
    prompts: Sequence[str], values: Sequence[float | None], is_share: bool = False
) -> dict[str, float | None]:
    by_prompt = defaultdict(list)  # A file of pairs or of answers repeats its prompts.
    for prompt, value in zip(prompts, values, strict=True):
        if value is not None:
            by_prompt[prompt].append(value)
    # Equal values would give Student's interval no width, however few they are. A share's is never that sure.
    low, high = (rate_interval if is_share else mean_interval)(list(by_prompt.values())) or (None, None)
    return {"mean": mean_or_none(values), "low": low, "high": high}


def _show_examples(results: Sequence[ScoredGroups]) -> None:
    """The first few prompts, so that nothing is picked for looking good."""
    rows = [
        [
            shorten(prompt_text(answers[0][0].prompt.raw), EXAMPLE_CHARACTERS),
            *(
                f"({number(scores[0].total)}) {shorten(group.completions[0].text.strip(), EXAMPLE_CHARACTERS)}"
                for group, scores in answers
            ),
        ]
        for answers in zip(*(scored[:EXAMPLES] for scored in results), strict=True)
    ]
    print_table("The first answers, with their scores", ["prompt", *ROLES[: len(results)]], rows)


def _show_figures(summary: dict[str, Any]) -> None:
    columns = [column for column in (*ROLES, "difference") if column in summary]
    rows = [
        [metric_name(name), *(_with_interval(summary[column][name]) for column in columns)]
        for name in summary["model"]
        if name != "unscored" or any(summary[column][name]["mean"] for column in columns)
    ]
    if "difference" in summary:
        rows.append(["win rate", "", "", _with_interval(summary["win_rate"])])
        rows.append(["KL", "", "", _with_interval(summary["kl"])])
    how = (
        f"{summary['samples']} sampled at temperature {summary['temperature']:g}"
        if summary["temperature"]
        else "greedy"
    )
    title = (
        f"{' against '.join(filter(None, summary['names'].values()))}\n{summary['prompts']} prompts, {how}; "
        f"{CONFIDENCE:.0%} intervals over prompts; a score of {summary['pass_score']:g} or more passes"
    )
    print_table(title, ["", *columns], rows)


def _with_interval(estimate: dict[str, float | None]) -> str:
    bounds = "" if estimate["low"] is None else f" [{number(estimate['low'])}, {number(estimate['high'])}]"
    return number(estimate["mean"]) + bounds
