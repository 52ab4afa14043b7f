"""What `rlhf eval` prints."""

from collections.abc import Sequence

from rlhf.tracking.console import print_table
from rlhf.tracking.formatting import metric_name, number, prompt_text, shorten
from rlhf.types import Record, ScoredGroups

ROLES = ("model", "against")
EXAMPLES = 3
EXAMPLE_CHARACTERS = 400


def show_examples(results: Sequence[ScoredGroups]) -> None:
    """The first few prompts, so that nothing is picked for looking good."""
    rows = []
    for answers in zip(*(scored[:EXAMPLES] for scored in results), strict=True):
        row = [shorten(prompt_text(answers[0][0].prompt.raw), EXAMPLE_CHARACTERS)]
        for group, scores in answers:
            text = shorten(group.completions[0].text.strip(), EXAMPLE_CHARACTERS)
            row.append(f"({number(scores[0].total)}) {text}")
        rows.append(row)
    print_table("The first answers, with their scores", ["prompt", *ROLES[: len(results)]], rows)


def show_scorecard(summary: Record, confidence: float) -> None:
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
        f"{confidence:.0%} intervals over prompts; a score of {summary['pass_score']:g} or more passes"
    )
    print_table(title, ["", *columns], rows)


def _with_interval(estimate: dict[str, float | None]) -> str:
    bounds = "" if estimate["low"] is None else f" [{number(estimate['low'])}, {number(estimate['high'])}]"
    return number(estimate["mean"]) + bounds
