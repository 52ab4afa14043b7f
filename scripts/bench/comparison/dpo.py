"""Times a step of `rlhf dpo` beside TRL's DPOTrainer, on the same pairs. docs/results/speed.md#dpo gives the method."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

LEARNING_RATE = 1e-6
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "trl": {},
    "trl-precompute": {"precompute_ref_log_probs": True, "pad_to_multiple_of": None},
}
Timings = list[tuple[float, float]]
"""The seconds of each call: on the clock, and of the processor."""


def timed(function: Callable[..., Any], timings: Timings) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        wall, cpu = time.perf_counter(), time.process_time()
        result = function(*args, **kwargs)
        timings.append((time.perf_counter() - wall, time.process_time() - cpu))
        return result

    return wrapper


def sample_pairs(path: Path, count: int) -> list[dict[str, str]]:
    """At random, as training draws them. Neighbours in a file share prompts and answers, which would favour us."""
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]
    drawn = random.Random(0).sample(rows, count)
    return [{"prompt": row["prompt"] + "\n", "chosen": row["chosen"], "rejected": row["rejected"]} for row in drawn]


def run_ours(args: argparse.Namespace, data: Path, steps: Timings, reference: Timings) -> list[float]:
    import rlhf

    rlhf.tune_process()
    from rlhf.cli.main import main as command
    from rlhf.training.dpo.logprobs import ReferenceLogprobs
    from rlhf.training.dpo.training import DpoTraining

    folder = data.parent / "run"
    settings = (
        f"data.shuffle=false data.chat=false train.batch_size={args.batch_size} train.lr={LEARNING_RATE} "
        "train.precision=fp32 checkpoint.every=0 log.wandb.mode=disabled"
    )
    with ExitStack() as patches:
        patches.enter_context(patch.object(DpoTraining, "step", timed(DpoTraining.step, steps)))
        patches.enter_context(patch.object(ReferenceLogprobs, "read", timed(ReferenceLogprobs.read, reference)))
        if args.trainer == "rlhf-mkl":
            patches.enter_context(patch("rlhf.kernels.products.prefers_onednn", lambda: False))
        if command(["dpo", f"model.name={args.model}", f"data.train={data}", f"run.dir={folder}", *settings.split()]):
            sys.exit(1)
    return [json.loads(line)["train/loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def run_trl(args: argparse.Namespace, data: Path, steps: Timings, reference: Timings) -> list[float]:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import DPOConfig, DPOTrainer

    class StepClock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter(), time.process_time()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps.append((time.perf_counter() - self.began[0], time.process_time() - self.began[1]))

    config = DPOConfig(
        output_dir=str(data.parent / "run"),
        model_init_kwargs={"dtype": "float32"},
        num_train_epochs=1,
        per_device_train_batch_size=args.batch_size,
        train_sampling_strategy="sequential",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        activation_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **TRL_SETTINGS[args.trainer],
    )
    rows = Dataset.from_list(list(map(json.loads, data.read_text().splitlines())))
    with patch.object(DPOTrainer, "_precompute_ref_logps", timed(DPOTrainer._precompute_ref_logps, reference)):
        trainer = DPOTrainer(args.model, args=config, train_dataset=rows, callbacks=[StepClock()])
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def measure_here(args: argparse.Namespace) -> dict[str, Any]:
    steps: Timings = []
    reference: Timings = []
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        data = Path(folder, "pairs.jsonl")
        data.write_text(
            "".join(json.dumps(row) + "\n" for row in sample_pairs(args.pairs, args.steps * args.batch_size))
        )
        losses = (run_trl if args.trainer in TRL_SETTINGS else run_ours)(args, data, steps, reference)
    from scripts.bench.measure import peak_memory_gb  # It imports torch, which must follow `tune_process`.

    def per_step(clock: int) -> tuple[float, float]:
        """A pass of the reference that runs ahead is spread over the steps."""
        ahead = sum(one[clock] for one in reference) / len(steps)
        return fmean(one[clock] for one in steps) + ahead, ahead

    return {"wall": per_step(0), "cpu": per_step(1), "peak_gb": peak_memory_gb(), "losses": losses}


def measure_apart(trainer: str) -> dict[str, Any]:
    print(f"Running {trainer}", file=sys.stderr)
    command = [sys.executable, "-m", "scripts.bench.comparison.dpo", *sys.argv[1:], "--trainer", trainer]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="JSONL with text in `prompt`, `chosen` and `rejected`")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--batch-size", type=int, default=8, help="pairs in a step; 8 is TRL's default")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--trainer", choices=["rlhf", "rlhf-mkl", *TRL_SETTINGS], help="print only this one's figures")
    args = parser.parse_args()
    if args.trainer:
        print(json.dumps(measure_here(args)))
        return

    from rlhf.kernels.products import prefers_onednn

    trainers = ["trl", "rlhf", "trl-precompute", *(["rlhf-mkl"] if prefers_onednn() else [])]
    results = {trainer: measure_apart(trainer) for trainer in trainers}
    print("| trainer | step, s | of it, the reference ahead | times ours | processor, s | peak GB | last loss |")
    print("|---|---|---|---|---|---|---|")
    for trainer, result in results.items():
        step, ahead = result["wall"]
        cells = [f"{step:.1f}", f"{ahead:.1f}", f"{step / results['rlhf']['wall'][0]:.2f}", f"{result['cpu'][0]:.1f}"]
        print(f"| `{trainer}` | {' | '.join(cells)} | {result['peak_gb']:.2f} | {result['losses'][-1]:.5f} |")


if __name__ == "__main__":
    main()
