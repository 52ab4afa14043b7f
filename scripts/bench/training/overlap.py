"""Times `rollout.lag` and `rollout.processes`, and prints the tables of docs/results/speed.md#sampling-beside-training.

python -m scripts.bench.training.overlap slow-reward
python -m scripts.bench.training.overlap ragged
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from scripts.bench.comparison.workloads import LEARNING_RATE, WORKLOADS, Workload, build_rows, checksum, read_gsm8k
from scripts.markdown import markdown_table

Metrics = dict[str, float]


def slow_checksum(completion_ids: list[list[int]], informative: list[bool], seconds: float) -> list[float]:
    """Waits as a judge on another machine would, and uses no processor."""
    time.sleep(seconds)
    return checksum(completion_ids, informative)


@dataclass(frozen=True)
class Bench:
    workload: Workload
    gsm8k: list[dict[str, str]]

    def run(self, steps: int, *, processes: int, samplers: int = 0, lag: int = 0, reward: float = 0) -> list[Metrics]:
        """The metrics of each step of one run. Its processes share the machine's cores evenly."""
        workload = self.workload
        rows = build_rows(workload, self.gsm8k, workload.prompts * (steps + lag))
        print(f"Running {processes=} {samplers=} {lag=} {reward=:.1f}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
            keys = {
                "model.name": workload.model,
                "data.train": folder / "prompts.jsonl",
                "data.shuffle": "false",
                "reward.slow.path": "scripts.bench.training.overlap:slow_checksum",
                "reward.slow.kwargs.seconds": reward,
                "reward.slow.timeout": 60 + reward,
                "algo.kl.coef": workload.kl_coef,
                "rollout.prompts_per_step": workload.prompts,
                "rollout.group_size": workload.group_size,
                "rollout.max_new_tokens": workload.new_tokens,
                "rollout.stop_ids": json.dumps(workload.extra_stop_ids),
                "rollout.lag": lag,
                "rollout.processes": samplers,
                "train.steps": steps,
                "train.lr": LEARNING_RATE,
                "train.precision": "fp32",
                "checkpoint.every": 0,
                "log.wandb.mode": "disabled",
                "run.dir": folder / "run",
            }
            launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"] if processes > 1 else []
            command = [sys.executable, *launcher, "-m", "rlhf", "train", *(f"{key}={keys[key]}" for key in keys)]
            threads = max((os.cpu_count() or 1) // processes, 1)
            ended = subprocess.run(
                command, env=os.environ | {"OMP_NUM_THREADS": str(threads)}, capture_output=True, text=True
            )
            if ended.returncode:
                sys.exit(ended.stderr)
            return [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]


def mean(steps: list[Metrics], name: str = "time/step") -> float:
    return fmean(step[name] for step in steps)


def slow_reward(bench: Bench, timed_steps: int) -> list[list[str]]:
    """The reward waits as long as a whole step takes in the same layout when the reward costs nothing."""
    table = [["layout", "reward, s", "lag 0, s", "lag 1, s", "speed-up"]]
    for name, samplers in (("one process", 0), ("one trainer and one sampler", 1)):
        layout = {"processes": 1 + samplers, "samplers": samplers}
        reward = mean(bench.run(1 + timed_steps, **layout)[1:])
        in_turn = mean(bench.run(1 + timed_steps, reward=reward, **layout)[1:])
        # Step 2 is left out too, since its batch was sampled together with the first.
        overlapped = mean(bench.run(2 + timed_steps, lag=1, reward=reward, **layout)[2:])
        table.append([name, f"{reward:.1f}", f"{in_turn:.1f}", f"{overlapped:.1f}", f"{in_turn / overlapped:.2f}x"])
    return table


def ragged(bench: Bench, timed_steps: int) -> list[list[str]]:
    table = [["layout", "step, s", "sampling, s", "forward, s", "update, s", "waiting, s", "mean length"]]
    for name, samplers in (("two ordinary processes, lag 0", 0), ("one trainer and one sampler, lag 1", 1)):
        steps = bench.run(1 + timed_steps, processes=2, samplers=samplers, lag=samplers)[1:]
        names = ("time/step", "time/rollout", "time/forward", "time/update", "time/wait", "completion/length")
        table.append([name, *(f"{mean(steps, name):.1f}" for name in names)])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["slow-reward", "ragged"])
    parser.add_argument("--gsm8k", help="GSM8K's train.jsonl, in place of the hub data set")
    parser.add_argument("--steps", type=int, help="those that are timed: 2 for slow-reward, and 1 for ragged")
    parser.add_argument("--model", help="another model than the workload's")
    args = parser.parse_args()

    if args.benchmark == "ragged":
        measure, workload, steps = ragged, WORKLOADS["ragged"], 1
    else:
        measure, workload, steps = slow_reward, replace(WORKLOADS["short"], prompts=4), 2
    bench = Bench(replace(workload, model=args.model or workload.model), read_gsm8k(args.gsm8k))
    headers, *rows = measure(bench, args.steps or steps)
    print(markdown_table(headers, rows))


if __name__ == "__main__":
    main()
