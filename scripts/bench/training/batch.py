"""The host's work on a step's batch, which every process repeats and which more GPUs do not shorten.

Run it from the checkout: python -m scripts.bench.training.batch
"""

import argparse
import pickle
import time
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch

from rlhf.config.schema.algo import AlgoConfig
from rlhf.rollout.records import completion_records, rollout_metrics
from rlhf.training.rl.advantages import compute_advantages, load_estimator
from rlhf.training.rl.batch import Batch
from rlhf.training.rl.replay_buffer import MicroBatches
from rlhf.types import Completion, Episode, Group, Prompt, Score

T = TypeVar("T")

VOCABULARY = 150_000
GROUP_SIZE = 8
PROMPT_TOKENS = 128


def random_groups(prompts: int, tokens: int) -> list[Group]:
    generator = np.random.default_rng(0)

    def completion() -> Completion:
        logprobs = -generator.random(tokens, dtype=np.float32)
        return Completion(generator.integers(VOCABULARY, size=tokens).tolist(), logprobs.tolist(), 1.0, "length")

    groups = []
    for draw in range(prompts):
        prompt = Prompt("", "", "", generator.integers(VOCABULARY, size=PROMPT_TOKENS).tolist())
        groups.append(Group(draw, prompt, [Episode.of(prompt, completion()) for _ in range(GROUP_SIZE)]))
    return groups


def _with_arrays(group: Group) -> Group:
    return replace(group, episodes=[episode.with_arrays() for episode in group.episodes])


def time_a_step(groups: list[Group], processes: int) -> dict[str, float]:
    """CPU seconds for each part, on the first of so many processes."""
    seconds: dict[str, float] = {}

    def timed(name: str, work: Callable[[], T]) -> T:
        start = time.process_time()
        result = work()
        seconds[name] = time.process_time() - start
        return result

    algo = AlgoConfig()
    ranks = SimpleNamespace(count=processes, rank=0)
    runtime: Any = SimpleNamespace(processes=ranks, micro_batch_tokens=16384, device=torch.device("cpu"))
    model: Any = SimpleNamespace(uses_packing=True, max_packable_length=None)
    sent = pickle.dumps([_with_arrays(group) for group in groups])

    timed("packing its own episodes", lambda: pickle.dumps([_with_arrays(group) for group in groups[::processes]]))
    received = timed("unpickling the episodes", lambda: pickle.loads(sent))
    scored = [(group, [Score(float(index), {}) for index in range(GROUP_SIZE)]) for group in received]
    batch = timed("Batch.of", lambda: Batch.of(received))
    timed(
        "the advantages", lambda: compute_advantages(load_estimator(algo.estimator), batch, scored, algo, algo.kl.coef)
    )
    timed("cutting micro-batches", lambda: MicroBatches(batch, runtime).cut(model, range(len(batch.rows))))
    seconds["all that every process does"] = sum(seconds.values())
    timed("the main process's metrics and records", lambda: (rollout_metrics(scored), completion_records(scored)))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=1024, help="in each completion")
    parser.add_argument("--processes", type=int, default=8)
    args = parser.parse_args()
    torch.set_num_threads(1)  # As under torchrun.
    groups = random_groups(args.prompts, args.tokens)
    steps = [time_a_step(groups, args.processes) for _ in range(3)]
    print(f"{args.prompts * GROUP_SIZE * args.tokens:,} tokens. CPU seconds, the least of {len(steps)} steps:")
    for name in steps[0]:
        print(f"{min(step[name] for step in steps):7.3f}  {name}")


if __name__ == "__main__":
    main()
