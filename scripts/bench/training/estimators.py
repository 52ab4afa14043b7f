"""The four estimators as slow, obvious loops. Tests hold the real ones to them; `measure` times both."""

import importlib
import statistics
import timeit
from collections.abc import Callable
from functools import partial

import torch

from rlhf.algo.types import EstimatorInput, EstimatorSettings
from rlhf.config.schema.algo import EstimatorConfig

NAMES = ("ppo", "rloo", "grpo", "reinforce_pp")
PROMPTS, GROUP_SIZE, MAX_TOKENS = 64, 8, 512


def slow_advantages(name: str, batch: EstimatorInput, settings: EstimatorSettings) -> torch.Tensor:
    scores, scored, groups = batch.scores.tolist(), batch.scored.tolist(), batch.groups.tolist()
    pools: dict[int, list[int]] = {}
    keys = [0] * len(groups) if name == "reinforce_pp" else groups
    for row, key in enumerate(keys):
        if scored[row]:
            pools.setdefault(key, []).append(row)

    advantages = [[0.0] * batch.mask.shape[1] for _ in scores]
    for row, key in enumerate(keys):
        if not scored[row] or (name in ("rloo", "grpo") and len(pools[key]) < 2):
            continue
        places = [place for place, written in enumerate(batch.mask[row].tolist()) if written]
        rewards = batch.token_rewards[row, places].tolist()
        if name == "ppo" and batch.values is not None:
            rewards[-1] += scores[row]
            per_token = _gae(rewards, batch.values[row, places].tolist(), settings)
        else:
            others = [scores[other] for other in pools[key] if other != row]
            rewards[-1] += _outcome(name, scores[row], others, settings)
            per_token = _reward_to_go(rewards, settings.gamma)
        for place, advantage in zip(places, per_token, strict=True):
            advantages[row][place] = advantage
    return torch.tensor(advantages)


def _outcome(name: str, score: float, others: list[float], settings: EstimatorSettings) -> float:
    if all(other == score for other in others):
        return 0.0
    if name == "rloo":
        return score - statistics.fmean(others)
    pool = [score, *others]
    mean = statistics.fmean(pool)
    std = (sum((value - mean) ** 2 for value in pool) / (len(pool) - settings.std_correction)) ** 0.5
    return (score - mean) / (std + settings.eps) if settings.normalize else score - mean


def _reward_to_go(rewards: list[float], gamma: float) -> list[float]:
    total, backwards = 0.0, []
    for reward in reversed(rewards):
        total = reward + gamma * total
        backwards.append(total)
    return backwards[::-1]


def _gae(rewards: list[float], values: list[float], settings: EstimatorSettings) -> list[float]:
    advantage, next_value, backwards = 0.0, 0.0, []
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        delta = reward + settings.gamma * next_value - value
        advantage = delta + settings.gamma * settings.lam * advantage
        next_value = value
        backwards.append(advantage)
    return backwards[::-1]


def measure() -> list[tuple[str, float, float]]:
    """Each estimator's name, its seconds and its loop's, on completions of 1 to 512 tokens. Best of five."""
    generator = torch.Generator().manual_seed(0)
    rows = PROMPTS * GROUP_SIZE
    batch = EstimatorInput(
        scores=torch.rand(rows, generator=generator),
        scored=torch.ones(rows, dtype=torch.bool),
        groups=torch.arange(rows) // GROUP_SIZE,
        mask=torch.arange(MAX_TOKENS) <= torch.randint(MAX_TOKENS, (rows, 1), generator=generator),
        token_rewards=torch.randn(rows, MAX_TOKENS, generator=generator) / 100,
        values=torch.rand(rows, MAX_TOKENS, generator=generator),
    )
    settings = EstimatorConfig()
    timings = []
    for name in NAMES:
        fast = partial(importlib.import_module(f"rlhf.algo.estimators.{name}").estimate, batch, settings)
        timings.append((name, _best_of_five(fast), _best_of_five(partial(slow_advantages, name, batch, settings))))
    return timings


def _best_of_five(call: Callable[[], object]) -> float:
    """On one thread, which is all that the loops can use."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return min(timeit.repeat(call, number=1, repeat=5))
    finally:
        torch.set_num_threads(threads)


if __name__ == "__main__":
    for name, vectorised, loop in measure():
        print(f"{name:13} {vectorised * 1000:6.1f} ms   loop {loop * 1000:6.1f} ms   {loop / vectorised:4.0f}x")
