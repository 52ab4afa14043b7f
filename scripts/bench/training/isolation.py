"""What isolating the tool of `task=calculator` adds to a step.

python -m scripts.bench.training.isolation [SECONDS_OF_A_STEP]

It plays a step's episodes with no model, on threads and in worker processes, and compares the two. In a real step the
sampler works while a call is away, so the added time here is an upper bound.
"""

import contextlib
import statistics
import sys
import time

import psutil

from rlhf.config.schema.env import EnvConfig
from rlhf.envs.base import Action
from rlhf.envs.pool import Environment, EnvironmentPool
from scripts.markdown import markdown_table

EPISODES = 16
"""The task's 4 prompts, with 4 episodes each. Each makes one call."""
STEPS = 200
CALL = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": "417 * 389"}}}


async def play(environment: Environment, seed: int) -> None:
    await environment.reset([{"role": "user", "content": "What is 417 times 389?"}], {}, seed)
    outcome = await environment.step(Action("", [CALL]))
    assert outcome.messages[0]["content"] == "162213"
    await environment.step(Action("162213"))
    await environment.close()


def cpu_seconds() -> float:
    """Of this process and all of its workers."""
    workers = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


def measure(isolate: bool) -> tuple[float, float]:
    """A step's median seconds on the clock, and its mean seconds of CPU."""
    config = EnvConfig(tools=["rlhf.tasks.calculator:calculator"], isolate=isolate)
    with contextlib.closing(EnvironmentPool(config)) as environments:
        seconds, cpu_before = [], cpu_seconds()
        for _ in range(STEPS):
            start = time.perf_counter()
            for episode in [environments.run(play(environments.new(), seed)) for seed in range(EPISODES)]:
                episode.result()
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds), (cpu_seconds() - cpu_before) / STEPS


def main() -> None:
    rows = []
    for clock, threads, workers in zip(("clock", "CPU"), measure(False), measure(True), strict=True):
        added = workers - threads
        share = [f"{added / float(sys.argv[1]):.3%}"] if sys.argv[1:] else []
        rows.append([clock, *(f"{1000 * one:.1f}" for one in (threads, workers, added)), *share])
    print(
        markdown_table(["ms a step", "threads", "workers", "added", *(["of the step"] if sys.argv[1:] else [])], rows)
    )


if __name__ == "__main__":
    main()
