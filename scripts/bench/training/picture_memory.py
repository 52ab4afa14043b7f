"""Whether more pictures in the data take more memory: python -m scripts.bench.training.picture_memory [COUNT ...]

Each count gets a short run of `task=counting` in a process of its own. The pictures are noise, which JPEG cannot
shrink, and are stored inside a Parquet file, as the hub's data sets have them.
"""

import io
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet
from PIL import Image

from rlhf.runs.logs import read_run
from rlhf.types import Row
from scripts.markdown import markdown_table

KEYS = ["task=counting", "train.steps=2", "rollout.prompts_per_step=2", "data.eval=null", "checkpoint.every=0"]
SIDE = 512
ROWS_IN_A_GROUP = 100


def noisy_row(seed: int) -> Row:
    file = io.BytesIO()
    Image.frombytes("RGB", (SIDE, SIDE), random.Random(seed).randbytes(3 * SIDE**2)).save(file, "JPEG")
    return {"image": {"bytes": file.getvalue()}, "prompt": "How many red circles are there?", "answer": str(seed % 5)}


def write_pictures(path: Path, count: int) -> None:
    with pyarrow.parquet.ParquetWriter(path, pyarrow.Table.from_pylist([noisy_row(0)]).schema) as writer:
        for start in range(0, count, ROWS_IN_A_GROUP):
            seeds = range(count)[start : start + ROWS_IN_A_GROUP]
            writer.write_table(pyarrow.Table.from_pylist(list(map(noisy_row, seeds))))


def measure(count: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        data, run = Path(folder, "pictures.parquet"), Path(folder, "run")
        write_pictures(data, count)
        subprocess.run(
            [sys.executable, "-m", "rlhf", "train", *KEYS, f"data.train={data}", f"run.dir={run}"], check=True
        )
        return [f"{count:,}", f"{data.stat().st_size / 1e9:.2f}", f"{read_run(run).summary['peak_memory_gb']:.2f}"]


if __name__ == "__main__":
    counts = list(map(int, sys.argv[1:])) or [500, 5000]
    print(markdown_table(["Pictures", "File, GB", "Peak, GB"], list(map(measure, counts))))
