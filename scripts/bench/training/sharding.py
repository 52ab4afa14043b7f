"""Each rank's peak of private memory under FSDP2, as a random model loads, trains for a step, and is written.

Private memory is what the system cannot take back, so pages that are mapped from a file do not count. It needs Linux.
Run it from the checkout: python -m scripts.bench.training.sharding
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from tests.support.launch import free_port
from tests.support.tiny import save_tiny

SHAPE = {"hidden_size": 768, "intermediate_size": 2048, "head_dim": 192, "num_hidden_layers": 24}
PHASES = ("loading", "training", "saving")


def private_bytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return sum(int(status.split(f"{name}:")[1].split()[0]) * 1024 for name in ("RssAnon", "RssShmem"))


def phase_of(run: Path) -> str:
    if (run / "checkpoints").exists():
        return "saving"
    return "training" if (run / "run.json").exists() else "loading"


def measure(launcher: subprocess.Popen[bytes], run: Path) -> dict[tuple[int, str], int]:
    """By rank and phase."""
    peaks: dict[tuple[int, str], int] = {}
    while launcher.poll() is None:
        with suppress(psutil.Error, OSError, KeyError, IndexError):  # A process that is starting, or has ended.
            for worker in psutil.Process(launcher.pid).children():
                key = int(worker.environ()["RANK"]), phase_of(run)
                peaks[key] = max(peaks.get(key, 0), private_bytes(worker))
        time.sleep(0.02)
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--checkout", default=".", help="another version's, to measure that")
    parser.add_argument("overrides", nargs="*", help="for `rlhf sft`, such as model.lora.rank=8")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = save_tiny(folder / "model", dtype=torch.bfloat16, initializer_range=0.02, **SHAPE)
        weights = (folder / "model/model.safetensors").stat().st_size / 2
        rows = [{"prompt": f"{number} + 1 =", "completion": f" {number + 1}"} for number in range(args.processes)]
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

        launch = ["-m", "torch.distributed.run", f"--nproc-per-node={args.processes}", f"--master-port={free_port()}"]
        keys = [f"model.name={model}", f"data.train={folder / 'rows.jsonl'}", f"run.dir={folder / 'run'}"]
        keys += [f"train.batch_size={args.processes}", "train.steps=1", "checkpoint.every=1", "data.eval=null"]
        keys += ["train.device=cpu", "train.sharding=fsdp2", "log.wandb.mode=disabled", *args.overrides]
        launcher = subprocess.Popen([sys.executable, *launch, "-m", "rlhf", "sft", *keys], cwd=args.checkout)
        peaks = measure(launcher, folder / "run")
    if launcher.returncode:
        sys.exit(launcher.returncode)

    print(f"{weights / 1e6:.0f} million weights, which are {weights * 4 / 1e6:.0f} MB in float32. Peaks in MB:")
    for rank in range(args.processes):
        print(f"rank {rank}:", ", ".join(f"{phase} {peaks.get((rank, phase), 0) / 1e6:.0f}" for phase in PHASES))


if __name__ == "__main__":
    main()
