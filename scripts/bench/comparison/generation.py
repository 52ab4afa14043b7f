"""Times `rlhf generate` beside transformers' `generate` on the `ragged` workload. See docs/results/speed.md#generating.

python -m scripts.bench.comparison.generation --gsm8k train.jsonl
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from scripts.bench.comparison.workloads import WORKLOADS, build_rows, read_gsm8k

WORKLOAD = WORKLOADS["ragged"]
STEP_COMPLETIONS = WORKLOAD.prompts * WORKLOAD.group_size


def ours(prompts: Path) -> tuple[float, int]:
    """The command itself. Returns the seconds from its first prompt to its last line, and the tokens written."""
    import rlhf

    rlhf.tune_process()
    from rlhf.cli.main import main
    from rlhf.commands import generate
    from rlhf.types import Group, Record

    run, kept_lines = generate.DataGenerator.run, generate.kept_lines
    seconds: list[float] = []
    lengths: list[int] = []

    def timed_run(generation: generate.DataGenerator) -> None:
        start = time.perf_counter()
        run(generation)
        seconds.append(time.perf_counter() - start)

    def counted_lines(group: Group, *arguments: object) -> list[Record]:
        lengths.extend(episode.length for episode in group.episodes)
        return kept_lines(group, *arguments)  # type: ignore[arg-type]

    settings = {
        "data.train": prompts,
        "generate.output": prompts.with_name(f"{time.time_ns()}.jsonl"),
        "generate.samples": WORKLOAD.group_size,
        "rollout.max_new_tokens": WORKLOAD.new_tokens,
        "rollout.stop_ids": list(WORKLOAD.extra_stop_ids),
        "train.precision": "fp32",
    }
    with patch.object(generate.DataGenerator, "run", timed_run), patch.object(generate, "kept_lines", counted_lines):
        if main(["generate", WORKLOAD.model, *(f"{key}={value}" for key, value in settings.items())]):
            sys.exit(1)
    return seconds[0], sum(lengths)


def peer(prompts: Path, batch_size: int) -> tuple[float, int]:
    """Left-padded batches of `batch_size` completions, from the same distribution."""
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(WORKLOAD.model, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(WORKLOAD.model, dtype=torch.float32).to(device)
    stop_ids = [tokenizer.eos_token_id, *WORKLOAD.extra_stop_ids]
    conversations = [json.loads(line)["prompt"] for line in prompts.read_text().splitlines()]
    at_once, tokens = batch_size // WORKLOAD.group_size, 0
    torch.manual_seed(0)
    start = time.perf_counter()
    for first in range(0, len(conversations), at_once):
        inputs = tokenizer.apply_chat_template(
            conversations[first : first + at_once], add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(device)
        written = model.generate(
            **inputs,
            do_sample=True,
            top_k=0,
            num_return_sequences=WORKLOAD.group_size,
            max_new_tokens=WORKLOAD.new_tokens,
            eos_token_id=stop_ids,
        )[:, inputs["input_ids"].shape[1] :].cpu()
        tokenizer.batch_decode(written)
        is_stop = torch.isin(written, torch.tensor(stop_ids)).long()
        tokens += int((is_stop.cumsum(1) == is_stop).sum())  # Up to a row's first stop token, and with it.
    return time.perf_counter() - start, tokens


def measure(prompts: Path, batch_size: int) -> tuple[float, int, float]:
    """In a process of its own. Also returns the seconds of that whole process."""
    start = time.perf_counter()
    command = [sys.executable, "-m", f"{__package__}.generation", "--one", str(prompts), str(batch_size)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    seconds, tokens = json.loads(output.splitlines()[-1])
    return seconds, tokens, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", help="GSM8K's train.jsonl, in place of the hub data set")
    parser.add_argument("--prompts", type=int, default=16, help=f"each gets {WORKLOAD.group_size} completions")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        prompts, batch_size = Path(args.one[0]), int(args.one[1])
        print(json.dumps(peer(prompts, batch_size) if batch_size else ours(prompts)))
        return

    # Ours runs first and last, so that a machine whose speed drifts favours neither.
    batch_sizes = [0, *sorted({STEP_COMPLETIONS, args.prompts * WORKLOAD.group_size}), 0]
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.jsonl")
        rows = build_rows(WORKLOAD, read_gsm8k(args.gsm8k), args.prompts)
        prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))
        results = [measure(prompts, batch_size) for batch_size in batch_sizes]

    print("| program | tokens | sampling, s | tokens a second | whole process, s |\n|---|---|---|---|---|")
    for batch_size, (seconds, tokens, whole) in zip(batch_sizes, results, strict=True):
        name = f"transformers, batches of {batch_size}" if batch_size else "`rlhf generate`"
        print(f"| {name} | {tokens} | {seconds:.1f} | {tokens / seconds:.0f} | {whole:.1f} |")
    first, *peers, last = (tokens / seconds for seconds, tokens, _ in results)
    print(f"\nTokens a second, against transformers at its better batch size: {(first + last) / 2 / max(peers):.2f}x")


if __name__ == "__main__":
    main()
