"""One workload on this trainer."""

import json
import tempfile
from pathlib import Path
from typing import Any

import rlhf

from .measure import seconds_since_launch
from .workloads import LEARNING_RATE, WEIGHTS, Workload, checksum


def run(workload: Workload, rows: list[dict[str, Any]], steps: int, algo: str) -> dict[str, Any]:
    rlhf.tune_process()
    step_ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        config = {
            "algo": algo,
            "algo.kl.coef": workload.kl_coef,
            "model.name": workload.model,
            "data.shuffle": False,
            "rollout.prompts_per_step": workload.prompts,
            "rollout.group_size": workload.group_size,
            "rollout.max_new_tokens": workload.new_tokens,
            "rollout.stop_ids": list(workload.extra_stop_ids),
            "train.steps": steps,
            "train.lr": LEARNING_RATE,
            "train.precision": "fp32",
            "checkpoint.every": 0,
            "log.tokens": True,
            "log.wandb.mode": "disabled",
            "run.dir": folder,
        }
        metrics = rlhf.train(
            config, data=rows, rewards=checksum, callbacks=lambda *_: step_ends.append(seconds_since_launch())
        ).metrics
        dumps = [_read(file) for file in sorted(Path(folder, "rollouts").iterdir())]
    return {
        "startup": step_ends[0] - metrics[0]["time/step"],
        "step_seconds": [row["time/step"] for row in metrics],
        "lengths": [[len(row["completion_ids"]) for row in dump] for dump in dumps],
        "phases": [{name: value for name, value in row.items() if name.startswith("time/")} for row in metrics],
        "flop": [_least_flop(workload, dump) for dump in dumps],
    }


def _read(file: Path) -> list[dict[str, Any]]:
    with file.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def _least_flop(workload: Workload, dump: list[dict[str, Any]]) -> float:
    """A GRPO step's matrix products: per weight and token, 2 to sample, 2 for the reference and 6 to train.

    Each distinct prefix of a prompt counts once, and the head only on completions. Attention is left out.
    """
    body, head = WEIGHTS[workload.model]

    def cost(rows: list[dict[str, Any]]) -> int:
        prompts = {tuple(row["prompt_ids"]) for row in rows}
        prefixes = {prompt[: length + 1] for prompt in prompts for length in range(len(prompt))}
        written = sum(len(row["completion_ids"]) for row in rows)
        return body * (len(prefixes) + written - len(rows)) + head * written

    trained = [row for row in dump if workload.kl_coef or any(row["advantages"])]
    return (4 if workload.kl_coef else 2) * cost(dump) + 6 * cost(trained)
