"""Times every command beside another checkout and beside other libraries, and prints one table.

docs/results/speed.md gives the method.
"""

import argparse
import json
import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil

from scripts.bench.comparison.cases import CASES, LARGE, SIDES, SMALL, Case, Job, Side, rows_of, with_share
from scripts.bench.comparison.runner import Limits, measure
from scripts.bench.comparison.table import table

SETS = {"small": SMALL, "large": LARGE, "all": CASES}
SECONDS_TO_START = {"vllm": 25, "other": 7}


@dataclass(frozen=True)
class Planned:
    name: str
    title: str
    """With the number of prompts, if that was chosen."""
    case: Case
    side: str
    python: Path
    file: Path

    @property
    def seconds(self) -> float:
        side, (ours, peer) = SIDES[self.side], self.case.seconds
        start = SECONDS_TO_START["vllm" if side.needs == "vllm" else "other"]
        return self.case.launches * (start + side.pace * (ours if side.program == "rlhf" else peer))


def parse(arguments: list[str] | None) -> argparse.Namespace:
    sides = f"Sides: {', '.join(SIDES)}."
    parser = argparse.ArgumentParser(prog="python -m scripts.bench", description=__doc__, epilog=sides)
    add = parser.add_argument
    add("cases", nargs="*", default=["small"], help=f"{', '.join([*SETS, *CASES])}; by default small")
    add("--sides", type=lambda text: text.split(","), metavar="A,B", help="in place of each case's own")
    add("--baseline", type=Path, metavar="FOLDER", help="another checkout with its own .venv, for the released sides")
    add("--python", action="append", default=[], metavar="PACKAGE=PATH", help="runs the sides that need this package")
    add("--gsm8k", metavar="FILE", help="GSM8K's train.jsonl, in place of the hub data set")
    add("--ifeval", metavar="FILE", help="IFEval's input_data.jsonl, in place of the hub data set")
    add("--ifeval-share", type=float, default=1 / 16, metavar="SHARE", help="of its prompts; by default a sixteenth")
    add("--results", type=Path, default=Path("runs/bench"), metavar="FOLDER", help="those already there are kept")
    add("--again", action="store_true", help="replace the results of the chosen cases and sides")
    add("--dry-run", action="store_true", help="only print the estimate, and the table so far")
    add("--memory", type=float, default=0.85 * psutil.virtual_memory().total / 1e9, metavar="GB", help="for one job")
    add("--minutes", type=float, default=60, help="for one job")
    args = parser.parse_args(arguments)

    args.python = dict(choice.partition("=")[::2] for choice in args.python)
    packages = {side.needs for side in SIDES.values() if side.needs}
    for given, known in ((args.cases, [*SETS, *CASES]), (args.sides or [], SIDES), (args.python, sorted(packages))):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"There is no {unknown[0]!r}. Choose from {', '.join(known)}.")
    for file in (args.gsm8k, args.ifeval, args.baseline and args.baseline / ".venv/bin/python", *args.python.values()):
        if file is not None and not Path(file).is_file():
            parser.error(f"There is no file {file}.")
    if not 0 < args.ifeval_share <= 1:
        parser.error("--ifeval-share must be above 0, and at most 1.")
    return args


def python_of(side: Side, args: argparse.Namespace) -> Path | None:
    if side.is_baseline:
        return args.baseline and args.baseline.absolute() / ".venv/bin/python"
    if side.needs in args.python:
        return Path(args.python[side.needs]).absolute()
    return Path(sys.executable) if not side.needs or find_spec(side.needs) else None


def plan(args: argparse.Namespace) -> list[Planned]:
    """What is chosen, can run here, and has no result yet."""
    planned, left_out = [], set()
    for name in dict.fromkeys(name for choice in args.cases for name in SETS.get(choice, [choice])):
        case, title = CASES[name], name
        if case.workload.prompt_form == "ifeval":
            case = with_share(case, args.ifeval_share)
            title = f"{name}-{case.workload.prompts}"
        for side in args.sides or case.sides:
            file = args.results.absolute() / f"{title}.{side}.json"
            if not case.admits(SIDES[side]) or (file.exists() and not args.again):
                continue
            if python := python_of(SIDES[side], args):
                planned.append(Planned(name, title, case, side, python, file))
            else:
                left_out.add(side)
    for side in sorted(left_out):
        needs = SIDES[side].needs
        way = f"{needs}: install it, or pass --python {needs}=PATH" if needs else "--baseline"
        print(f"{side} is left out. It needs {way}.", file=sys.stderr)
    return planned


def main(arguments: list[str] | None = None) -> None:
    args = parse(arguments)
    planned = plan(args)
    minutes = sum(one.seconds for one in planned) / 60
    print(f"{len(planned)} jobs, in about {minutes:.0f} minutes on two cores of Zen 5.", file=sys.stderr)
    if not args.dry_run:
        args.results.mkdir(parents=True, exist_ok=True)
        try:  # Now, and not an hour into the sitting.
            jobs = [Job(one.case, SIDES[one.side], rows_of(one.case, args.gsm8k, args.ifeval)) for one in planned]
        except OSError as error:
            sys.exit(f"{error}\nWithout access to the hub, pass --gsm8k FILE and --ifeval FILE.")
        for number, (one, job) in enumerate(zip(planned, jobs, strict=True), 1):
            print(f"{number}/{len(planned)} {one.title} on {one.side}: ", end="", file=sys.stderr, flush=True)
            log, start = one.file.with_suffix(".log"), time.monotonic()
            result = measure(job, one.python, Limits(args.memory, args.minutes), log)
            result |= {"case": one.name, "title": one.title, "side": one.side, "whole": time.monotonic() - start}
            one.file.write_text(json.dumps(result))
            outcome = f"{result['error']} See {log}" if "error" in result else f"{result['seconds']:.1f} s"
            print(outcome, file=sys.stderr)
    print(table([json.loads(file.read_text()) for file in args.results.glob("*.json")]))


if __name__ == "__main__":
    main()
