"""Runs one trainer on one workload in this process and writes the measurements as JSON."""

import argparse
import importlib
import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from scripts.bench.comparison.workloads import WORKLOADS, build_rows, read_gsm8k
from scripts.bench.measure import matmul_gflops, peak_memory_gb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=["trl", "grpo", "ppo"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--gsm8k")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the prompts per step")
    parser.add_argument("--mkl", action="store_true", help="trains with torch's own products on any processor")
    args = parser.parse_args()

    workload = WORKLOADS[args.workload]
    workload = replace(workload, prompts=workload.prompts * args.scale)
    rows = build_rows(workload, read_gsm8k(args.gsm8k), workload.prompts * args.steps)
    if args.trainer == "trl":
        result = importlib.import_module(".peer", __package__).run(workload, rows, args.steps)
    else:
        with patch("rlhf.kernels.products.prefers_onednn", lambda: False) if args.mkl else nullcontext():
            result = importlib.import_module(".ours", __package__).run(workload, rows, args.steps, args.trainer)
    result |= {"peak_gb": peak_memory_gb(), "gflops": matmul_gflops()}
    args.output.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
