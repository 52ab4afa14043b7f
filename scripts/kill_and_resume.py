"""Kills a PPO run with SIGKILL at random moments, during saves too, and checks that it ends as an unbroken one.

Run it from the checkout: python -m scripts.kill_and_resume
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true"}  # A fork is only safe before threads start.

import tests.support.preload  # noqa: F401 (So that each attempt starts at once.)
from rlhf.cli.main import main as rlhf_main
from tests.support.small_runs import untimed
from tests.support.tiny import save_tiny

SETTINGS = [
    "algo=ppo",
    "algo.kl.target=0.1",
    "algo.kl.horizon=100",
    "data.train=builtin:sentiment",
    "data.holdout=4",
    "reward=function",
    "reward.function.path=tests.support.small_runs:checksum",
    "reward.function.in_process=true",
    "rollout.prompts_per_step=4",
    "rollout.group_size=2",
    "rollout.max_new_tokens=8",
    "train.lr=1e-3",
    "train.schedule=cosine",
    "train.minibatches=2",
    "train.epochs=2",
    "eval.every=3",
    "checkpoint.every=2",
    "log.tokens=true",
    "log.wandb.mode=disabled",
]


def launch(arguments: list[str], log: Path) -> BaseProcess:
    def run() -> None:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        sys.exit(rlhf_main(arguments))

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def wait_until(condition: Callable[[], bool], process: BaseProcess) -> None:
    while process.is_alive() and not condition():
        time.sleep(0.0005)


def steps_logged(run: Path) -> int:
    return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else 0


def is_saving(run: Path) -> bool:
    return any(run.glob("checkpoints/.*.partial/*"))


def kill_soon_after(step: int, run: Path, process: BaseProcess, rng: random.Random, in_a_save: bool) -> None:
    launched, config = time.time(), run / "config.yaml"  # Written anew once the attempt has taken over the folder.
    wait_until(lambda: config.exists() and config.stat().st_mtime > launched, process)
    wait_until(lambda: steps_logged(run) >= step, process)
    wait_until(lambda: not in_a_save or is_saving(run), process)
    time.sleep(rng.uniform(0, 0.003 if in_a_save else 0.05))
    process.kill()
    process.join()


def results(run: Path) -> dict[str, object]:
    newest = max(run.glob("checkpoints/step-*"))
    files = [
        *run.glob("rollouts/*"),
        *run.glob("evals/*"),
        *run.glob("model/*.safetensors"),
        *newest.glob("*.safetensors"),
    ]
    return {str(file.relative_to(run)): file.read_bytes() for file in files} | {"metrics": untimed(run)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken, log = (Path(scratch, name) for name in ("whole", "broken", "log"))
        model = save_tiny(Path(scratch, "tiny"))
        command = ["train", *SETTINGS, f"model.name={model}", f"train.steps={args.steps}"]
        during_saves = 0
        for kill, step in enumerate(sorted(rng.choices(range(1, args.steps - 2), k=args.kills))):
            process = launch([*command, f"run.dir={broken}"], log)
            kill_soon_after(step, broken, process, rng, in_a_save=kill % 2 == 1)
            if process.exitcode != -9:
                sys.exit(f"Attempt {kill + 1} ended with {process.exitcode} before it was killed:\n{log.read_text()}")
            during_saves += is_saving(broken)

        process = launch(["resume", str(broken)], log)
        wait_until(lambda: any(broken.glob(".model.partial/*")), process)  # And once more, while it writes the model.
        process.kill()
        process.join()
        if args.kills > 1 and not during_saves:
            sys.exit("No kill fell into a save, so this shows too little. Try more kills.")

        for arguments in (["resume", str(broken)], [*command, f"run.dir={whole}"]):
            process = launch(arguments, log)
            process.join()
            if process.exitcode:
                sys.exit(log.read_text())
        expected, found = results(whole), results(broken)
        if differing := sorted(name for name in expected | found if expected.get(name) != found.get(name)):
            sys.exit(f"These differ from the unbroken run's: {', '.join(differing)}")
    print(f"Killed {args.kills} times, {during_saves} of them during a save, and once at the end.")
    print("It ended bit for bit as the unbroken run.")


if __name__ == "__main__":
    main()
