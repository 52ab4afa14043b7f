"""Times a training step beside TRL's, one process at a time, and prints the tables of docs/results/speed.md."""

import argparse
import json
import subprocess
import sys
import time
from operator import truediv
from pathlib import Path
from statistics import fmean, median
from typing import Any

from rlhf.kernels.products import prefers_onednn
from scripts.bench.comparison.workloads import WORKLOADS, Workload
from scripts.bench.training import estimators
from scripts.markdown import markdown_table

Result = dict[str, Any]


def default_steps(trainer: str, workload: Workload, variant: str, quick: bool) -> int:
    if quick:
        return 1 if trainer == "trl" else min(3, workload.steps)
    if trainer == "ppo" or variant == "x10":
        return 3
    return workload.peer_steps if trainer == "trl" and workload.peer_steps else workload.steps


def measure(args: argparse.Namespace, trainer: str, workload: str, variant: str = "") -> Result:
    """One process's measurements. Of several steps the first is dropped, since it also warms up."""
    output = args.results / f"{'-'.join(filter(None, [trainer, workload, variant]))}.json"
    if not output.exists():
        print(f"Running {output.stem}", file=sys.stderr)
        command = [sys.executable, "-m", f"{__package__}.comparison.one", trainer, workload, str(output)]
        command += ["--steps", str(args.steps or default_steps(trainer, WORKLOADS[workload], variant, args.quick))]
        command += ["--scale", "10" if variant == "x10" else "1", *(["--gsm8k", args.gsm8k] if args.gsm8k else [])]
        command += ["--mkl"] if variant == "mkl" else []
        checkout = args.baseline if variant == "baseline" else None
        with output.with_suffix(".log").open("w") as log:
            if subprocess.run(command, stdout=log, stderr=log, cwd=checkout).returncode:
                sys.exit(f"That failed; see {log.name}. Without access to the hub, pass --gsm8k train.jsonl.")
    result = json.loads(output.read_text())
    return {name: value[1:] or value if isinstance(value, list) else value for name, value in result.items()}


def pooled(*runs: Result) -> Result:
    """The runs' steps as one run, with the highest peak and the mean of the other figures."""
    result: Result = {
        name: [step for run in runs for step in run[name]]
        if isinstance(value, list)
        else fmean(run[name] for run in runs)
        for name, value in runs[0].items()
    }
    return result | {
        "peak_gb": max(run["peak_gb"] for run in runs),
        "step": median(result["step_seconds"]),
        "tokens": fmean(map(sum, result["lengths"])),
    }


def side_by_side(args: argparse.Namespace, name: str) -> dict[str, Result]:
    """Our GRPO runs just before and after TRL, so that a machine whose speed drifts favours neither.

    Where our passes use another library than TRL's, one more run has them use the same. Its sampler stays as it is.
    """
    runs = {"mkl": pooled(measure(args, "grpo", name, "mkl"))} if prefers_onednn() else {}
    if args.baseline and WORKLOADS[name].turns == 1:  # An earlier release may have no tools.
        runs["baseline"] = pooled(measure(args, "grpo", name, "baseline"))
    before, peer = measure(args, "grpo", name), measure(args, "trl", name)
    if args.quick:
        return runs | {"trl": pooled(peer), "grpo": pooled(before)}
    after = measure(args, "grpo", name, "again")
    return runs | {"trl": pooled(peer), "grpo": pooled(before, after), "ppo": pooled(measure(args, "ppo", name))}


def print_table(headers: list[str], rows: list[list[str]]) -> None:
    print(markdown_table(headers, rows), end="\n\n")


def comparison(name: str, peer: Result, ours: Result) -> list[str]:
    limit = median(map(truediv, ours["flop"], ours["step_seconds"])) / (ours["gflops"] * 1e9)
    return [
        f"`{name}`",
        f"{peer['step']:.1f} / {ours['step']:.1f}",
        f"**{peer['step'] / ours['step']:.2f}x**",
        f"{peer['tokens']:.0f} / {ours['tokens']:.0f}",
        f"{peer['peak_gb']:.1f} / {ours['peak_gb']:.1f}",
        f"{peer['startup']:.0f} / {ours['startup']:.0f}",
        f"{peer['gflops']:.0f} / {ours['gflops']:.0f}",
        f"{limit:.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--gsm8k", help="GSM8K's train.jsonl, in place of the hub data set")
    parser.add_argument("--steps", type=int, help="for every run, in place of the 2 to 4 that keep a sitting short")
    parser.add_argument(
        "--quick", action="store_true", help="one run each, one step of TRL, and no PPO or larger batch"
    )
    parser.add_argument("--baseline", type=Path, help="another checkout of this project, to time in the same sitting")
    parser.add_argument(
        "--results",
        type=Path,
        default=Path(time.strftime("runs/bench-%Y%m%d-%H%M%S")),
        help="measurements already in this folder are kept, so an interrupted sitting goes on",
    )
    args = parser.parse_args()
    if (args.steps is not None and args.steps < 2) or set(args.workloads) - set(WORKLOADS):
        parser.error(f"give at least 2 steps, and workloads among {', '.join(WORKLOADS)}")
    args.results, args.gsm8k = args.results.resolve(), args.gsm8k and str(Path(args.gsm8k).resolve())
    args.results.mkdir(parents=True, exist_ok=True)

    results = {name: side_by_side(args, name) for name in args.workloads}
    rows = [comparison(name, runs["trl"], runs["grpo"]) for name, runs in results.items()]
    headers = ["step, s", "speed-up", "tokens written", "peak GB", "to first step, s", "machine's GFLOP/s"]
    print("Pairs are TRL / rlhf.\n")
    print_table(["workload", *headers, "share of the limit"], rows)

    for other, title in (("baseline", "the other checkout"), ("ppo", "PPO")):
        rows = [
            [f"`{name}`", f"{runs[other]['step']:.1f}", f"{runs[other]['peak_gb']:.1f}"]
            for name, runs in results.items()
            if other in runs
        ]
        if rows:
            print_table([f"workload, with {title}", "step, s", "peak GB"], rows)

    phases = ("rollout", "forward", "update")
    rows = []
    for name, runs in results.items():
        ours = runs["grpo"]
        medians = (median(step[f"time/{phase}"] for step in ours["phases"]) for phase in phases)
        spread = f"{min(ours['step_seconds']):.1f} to {max(ours['step_seconds']):.1f}"
        rows.append([f"`{name}`", *(f"{seconds:.1f}" for seconds in medians), spread])
    print_table(["workload", "sampling, s", "reference, s", "update, s", "fastest and slowest step, s"], rows)

    if prefers_onednn():
        steps = {name: (runs["trl"]["step"], runs["mkl"]["step"]) for name, runs in results.items()}
        rows = [[f"`{name}`", f"{ours:.1f}", f"{peer / ours:.2f}x"] for name, (peer, ours) in steps.items()]
        print_table(["workload, trained with MKL", "step, s", "speed-up"], rows)

    if "short" in results and not args.quick:
        scaled = [pooled(measure(args, "grpo", "short", scale)) for scale in ("x1", "x10")]
        rows = [[str(len(run["lengths"][0])), f"{run['step']:.1f}", f"{run['peak_gb']:.2f}"] for run in scaled]
        print_table(["completions per step of `short`", "step, s", "peak GB"], rows)

    rows = [[name, f"{fast * 1e3:.1f}", f"{slow * 1e3:.0f}"] for name, fast, slow in estimators.measure()]
    print_table(["estimator, 64 prompts x 8", "vectorised, ms", "loop, ms"], rows)


if __name__ == "__main__":
    main()
