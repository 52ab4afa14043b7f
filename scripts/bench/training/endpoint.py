"""What playing `task=calculator` through the endpoint adds to sampling, with 256 episodes at once.

python -m scripts.bench.training.endpoint [KEY=VALUE ...]

The same loop runs as `env.tools`, and as `env.agent` on a client. The weights stay as they are, so both sample the same
tokens, but for the turn after a malformed call, which only `env.tools` answers. Each has a process, and they take their
steps in turn, since a machine's speed may drift by more than the endpoint costs. The first step starts the workers, and
is shown apart. It takes about 18 GB.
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
CLIENTS = {"`http.client`": "on_http_client", "`openai`": "on_openai"}


def measure(keys: list[str], own_turn: Semaphore, next_turn: Semaphore) -> list[Metrics]:
    def wait_for_the_other(*_: object) -> None:
        next_turn.release()
        own_turn.acquire()

    rlhf.tune_process()
    own_turn.acquire()
    try:
        with tempfile.TemporaryDirectory() as folder:
            run = rlhf.train([*KEYS, *keys, f"run.dir={folder}"], callbacks=[wait_for_the_other])
            return [step for step in run.metrics if "time/rollout" in step]
    finally:
        for _ in range(MOST_STEPS):  # Or the other would wait for ever, should this one have failed.
            next_turn.release()


def measure_in_turn(first: list[str], second: list[str]) -> list[list[Metrics]]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(2, context) as processes:
        turns = [manager.Semaphore(1), manager.Semaphore(0)]
        return list(processes.map(measure, [first, second], turns, reversed(turns)))


def compare(agent: str) -> list[str]:
    """Pairs are `env.tools` / `env.agent`."""
    runs = measure_in_turn(sys.argv[1:], [f"env.agent={AGENTS}:{agent}", *sys.argv[1:]])
    tokens = [median(step["completion/length"] for step in run) for run in runs]
    firsts = [run[0]["time/rollout"] for run in runs]
    later = [[step["time/rollout"] for step in run[1:]] for run in runs]
    added = [as_agent / as_tools - 1 for as_tools, as_agent in zip(*later, strict=True)]
    pairs = ["{:.1f} / {:.1f}".format(*pair) for pair in (tokens, firsts, map(median, later))]
    return [*pairs, f"{median(added):+.1%} ({min(added):+.0%} to {max(added):+.0%})"]


def main() -> None:
    rows = [[client, *compare(agent)] for client, agent in CLIENTS.items()]
    print(markdown_table(["client", "tokens an episode", "first step, s", "later steps, s", "added to a step"], rows))


if __name__ == "__main__":
    main()
