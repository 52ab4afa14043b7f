"""Times a step of a hybrid model on the fast path and on the plain one, each in a process of its own."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import rlhf
from rlhf.types import Metrics
from scripts.bench.comparison.workloads import LEARNING_RATE, SMOLLM2, WORKLOADS, build_rows, checksum, read_gsm8k
from scripts.bench.measure import peak_memory_gb

# The widths of Qwen3.5-0.8B, which has 24 layers. Three in every four are recurrent.
QWEN = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}


def write_model(folder: Path, layers: int) -> None:
    """Random weights, with SmolLM2's tokenizer."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model("qwen3_5_text", num_hidden_layers=layers, **QWEN, **tokens)
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def last_step(folder: Path, name: str, fast_path: bool, steps: int, gsm8k: str | None) -> Metrics:
    rlhf.tune_process()
    workload = WORKLOADS[name]
    config = {
        "algo": "grpo",
        "algo.kl.coef": workload.kl_coef,
        "model": {"name": str(folder / "model"), "fast_path": fast_path},
        "data.shuffle": False,
        "rollout.prompts_per_step": workload.prompts,
        "rollout.group_size": workload.group_size,
        "rollout.max_new_tokens": workload.new_tokens,
        "train": {"steps": steps, "lr": LEARNING_RATE, "precision": "fp32"},
        "checkpoint.every": 0,
        "log.wandb.mode": "disabled",
        "run.dir": str(folder / f"{name}-{fast_path}"),
    }
    rows = build_rows(workload, read_gsm8k(gsm8k), workload.prompts * steps)
    return rlhf.train(config, data=rows, rewards=checksum).metrics[-1] | {"peak_gb": peak_memory_gb()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.bench.engine.hybrids", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["chat", "long"])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=1, help="the last one is timed")
    parser.add_argument("--gsm8k", help="GSM8K's train.jsonl, in place of the hub data set")
    args = parser.parse_args()

    spawning = multiprocessing.get_context("spawn")
    rows = []
    with TemporaryDirectory() as name, ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as pool:
        folder = Path(name)
        pool.submit(write_model, folder / "model", args.layers).result()
        for workload in args.workloads:
            plain, fast = (
                pool.submit(last_step, folder, workload, fast_path, args.steps, args.gsm8k).result()
                for fast_path in (False, True)
            )
            columns = ("time/step", "time/rollout", "time/forward", "time/update", "peak_gb")
            pairs = [f"{plain[column]:.1f} / {fast[column]:.1f}" for column in columns]
            rows.append([f"`{workload}`", f"**{plain['time/step'] / fast['time/step']:.1f}x**", *pairs])
    print("Pairs are plain / fast.\n")
    print("| workload | speed-up | step, s | sampling, s | reference, s | update, s | peak GB |")
    for row in (["---"] * len(rows[0]), *rows):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
