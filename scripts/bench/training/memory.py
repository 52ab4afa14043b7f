"""Peak memory as a run goes on: PPO with evaluation, checkpoints and token dumps. A leak would show as a slope.

Run it from the checkout: python -m scripts.bench.training.memory
"""

import argparse
import tempfile

import rlhf
from rlhf.runtime.environment import tune_process
from scripts.bench.measure import peak_memory_gb
from tests.support.tiny import save_tiny


def length(completions: list[str], **_: object) -> list[float]:
    return [len(text) % 7 for text in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="in place of a small random Llama, whose completions differ in length")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    tune_process()  # The model is made before the run, which would be too late.
    peaks: dict[int, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        shape = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "initializer_range": 0.02}
        config = {
            "algo": "ppo",
            "model.name": args.model or save_tiny(f"{folder}/start", **shape),
            "data.holdout": 4,
            "rollout": {"prompts_per_step": 4, "group_size": 4, "max_new_tokens": 32, "stop_ids": list(range(8))},
            "train.steps": args.steps,
            "eval.every": 20,
            "checkpoint.every": 20,
            "log": {"tokens": True, "wandb.mode": "disabled"},
            "run.dir": f"{folder}/run",
        }
        rlhf.train(
            config,
            data="builtin:sentiment",
            rewards=length,
            callbacks=lambda step, _: peaks.update({step: peak_memory_gb()}),
        )
    for step in range(25, args.steps + 1, 25):
        print(f"peak by step {step}: {peaks[step]:.3f} GB")


if __name__ == "__main__":
    main()
