"""The results as one table."""

from itertools import groupby

from scripts.bench.comparison.cases import CASES, SIDES, Result
from scripts.markdown import markdown_table

HEADERS = ["case", "side", "precision", "tokens", "time, s", "times ours", "first step at, s", "peak GB", "notes"]
LEGEND = (
    "Time is a step's where there are steps, and otherwise the whole command's. Tokens are those read + written, or\n"
    "those trained on. `times ours` is over our command in the same precision, and the fastest peer in each is bold."
)
SAME_WORK = 0.05
"""The share by which two counts of written tokens may differ before the ratio is also given for a token."""


def table(results: list[Result]) -> str:
    def place(result: Result) -> tuple[int, str, int]:
        return list(CASES).index(result["case"]), result["title"], list(SIDES).index(result["side"])

    rows = []
    for _, group in groupby(sorted(results, key=place), key=lambda result: result["title"]):
        of_the_case = list(group)
        rows += [_row(result, of_the_case) for result in of_the_case]
    return f"{markdown_table(HEADERS, rows)}\n\n{LEGEND}"


def _row(result: Result, of_the_case: list[Result]) -> list[str]:
    precision = SIDES[result["side"]].precision
    names, peak = [f"`{result['title']}`", result["side"], precision], f"{result['peak_gb']:.1f}"
    if "error" in result:
        return [*names, "", "failed", "", "", peak, result["error"].replace("|", "/")]

    alike = [one for one in of_the_case if "error" not in one and SIDES[one["side"]].precision == precision]
    ours = next((one for one in alike if one["side"] in ("rlhf", "rlhf-bf16")), None)
    peers = [one for one in alike if SIDES[one["side"]].program != "rlhf"]
    tokens, notes = result.get("tokens", []), [result.get("note")]
    times = ""
    if ours:
        ratio = result["seconds"] / ours["seconds"]
        is_fastest = result is min(peers, key=lambda one: one["seconds"], default=None)
        times = f"**{ratio:.2f}**" if is_fastest else f"{ratio:.2f}"
        if tokens and tokens[-1] and abs(ours["tokens"][-1] / tokens[-1] - 1) > SAME_WORK:
            notes.append(f"{ratio * ours['tokens'][-1] / tokens[-1]:.2f} times ours for a token")
    start = f"{result['start']:.1f}" if "start" in result else ""
    work = " + ".join(map(str, tokens))
    return [*names, work, f"{result['seconds']:.2f}", times, start, peak, "; ".join(filter(None, notes))]
