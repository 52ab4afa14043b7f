"""Times `load_prompts` on a generated file, and reports the process's peak memory, imports included."""

import argparse
import csv
import json
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from transformers import AutoTokenizer

from rlhf.config.schema.data import DataConfig
from rlhf.data.prompts import load_prompts

SENTENCES = [
    "A baker sells {} loaves in the morning and twice as many in the afternoon.",
    "Each of the {} boxes in the café holds a dozen eggs.",
    "The train covers {} kilometres before its first stop.",
    "A tank loses {} litres of water every day.",
]


def word_problems(count: int) -> Iterator[dict[str, str]]:
    """About 250 characters each, like a school word problem."""
    rng = random.Random(0)
    for index in range(count):
        story = " ".join(sentence.format(rng.randrange(1000)) for sentence in rng.choices(SENTENCES, k=4))
        yield {"question": f"{story} How many are left?", "answer": str(index)}


def write_file(path: Path, rows: Iterator[dict[str, str]]) -> None:
    if path.suffix == ".parquet":
        return write_verl(path, rows)
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".json":
            file.writelines(("," if index else "[") + json.dumps(row) for index, row in enumerate(rows))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def write_verl(path: Path, rows: Iterator[dict[str, str]]) -> None:
    import pyarrow.parquet

    nested = (
        {
            "data_source": "word problems",
            "prompt": [{"role": "user", "content": row["question"]}],
            "reward_model": {"style": "rule", "ground_truth": row["answer"]},
            "extra_info": {"split": "train", "index": index},
        }
        for index, row in enumerate(rows)
    )
    batch = pyarrow.Table.from_pylist(list(islice(nested, 10_000)))
    with pyarrow.parquet.ParquetWriter(path, batch.schema) as writer:
        while len(batch):
            writer.write_table(batch)
            batch = pyarrow.Table.from_pylist(list(islice(nested, 10_000)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--format", choices=["jsonl", "json", "csv", "parquet"], default="jsonl")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=512, help="the longest prompt that is kept")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"prompts.{args.format}")
        write_file(path, word_problems(args.rows))
        start = time.perf_counter()
        data = DataConfig(train=str(path), holdout=256)
        prompts = load_prompts(data, tokenizer, max_tokens=args.max_tokens, seed=0, template_kwargs={}).train
        assert prompts is not None
        prompts.draw(0, 32)
        seconds = time.perf_counter() - start
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{args.format}: {args.rows:,} rows, {prompts.dropped:,} dropped, {seconds:.1f} s, {peak_bytes / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
