"""What playing `task=calculator` through the endpoint adds to sampling, with 256 episodes at once.

python -m scripts.bench.training.endpoint [KEY=VALUE ...]

The same loop runs as `env.tools`, and as `env.agent` on two clients. The weights stay as they are, so all three sample
the same tokens, but for the turn after a malformed call, which only `env.tools` answers. Each has a process, and
they take their steps in turn, since a machine's speed may drift by more than the endpoint costs. The first step starts
the workers, and is shown apart.
"""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from threading import Semaphore

import rlhf
from rlhf.types import Metrics
from scripts.markdown import markdown_table

KEYS = [
    "task=calculator",
    "rollout.prompts_per_step=32",
    "rollout.group_size=8",
    "env.workers=256",
    "train.steps=8",
    "data.eval=null",
    "checkpoint.every=0",
    "log.wandb.mode=disabled",
    # With equal scores there is no advantage, and so no update to wait for.
    "reward=length",
    "reward.length.target=1",
    "score.clip=[0,0]",
]
MOST_STEPS = 1000
AGENTS = "scripts.bench.training.agents"
ARMS = {
    "`env.tools`": [],
    "`env.agent`, on `http.client`": [f"env.agent={AGENTS}:on_http_client"],
    "`env.agent`, on `openai`": [f"env.agent={AGENTS}:on_openai"],
}


def measure(keys: list[str], own_turn: Semaphore, next_turn: Semaphore) -> list[Metrics]:
    def wait_for_the_others(*_: object) -> None:
        next_turn.release()
        own_turn.acquire()

    rlhf.tune_process()
    own_turn.acquire()
    try:
        with tempfile.TemporaryDirectory() as folder:
            run = rlhf.train([*KEYS, *keys, f"run.dir={folder}"], callbacks=[wait_for_the_others])
            return [step for step in run.metrics if "time/rollout" in step]
    finally:
        for _ in range(MOST_STEPS):  # Or the others would wait for ever, should this one have failed.
            next_turn.release()


def measure_in_turn(arms: list[list[str]]) -> list[list[Metrics]]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(arms), context) as processes:
        turns = [manager.Semaphore(int(place == 0)) for place in range(len(arms))]
        return list(processes.map(measure, arms, turns, [*turns[1:], turns[0]]))


def main() -> None:
    runs = measure_in_turn([[*keys, *sys.argv[1:]] for keys in ARMS.values()])
    with_tools, rows = [step["time/rollout"] for step in runs[0][1:]], []
    for name, (first, *later) in zip(ARMS, runs, strict=True):
        seconds = [step["time/rollout"] for step in later]
        added = [own / base - 1 for own, base in zip(seconds, with_tools, strict=True)]
        tokens = median(step["completion/length"] for step in later)
        spread = f"{median(added):+.1%} ({min(added):+.0%} to {max(added):+.0%})"
        rows.append([name, f"{tokens:.1f}", f"{first['time/rollout']:.1f}", f"{median(seconds):.1f}", spread])
    print(markdown_table(["", "tokens an episode", "first step, s", "later steps, s", "added to a step"], rows))


if __name__ == "__main__":
    main()
