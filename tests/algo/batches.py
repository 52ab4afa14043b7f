"""Estimator inputs for tests."""

import importlib

import torch

from rlhf.algo.losses import LossInput
from rlhf.algo.types import EstimatorInput
from rlhf.config.schema.algo import EstimatorConfig
from rlhf.training.rl.loss import load_loss


def built_in(name):
    return importlib.import_module(f"rlhf.algo.estimators.{name}").estimate


def advantages_of(name, batch, **settings):
    return built_in(name)(batch, EstimatorConfig(**settings)).advantages


def policy_loss(logprobs, old, advantages, settings, sequences):
    """The built-in loss of `settings` on flat tokens, and which were clipped. `sequences` gives each one's row."""
    mask = sequences == torch.arange(int(sequences.max()) + 1)[:, None]
    batch = LossInput(logprobs * mask, old * mask, None, advantages * mask, mask)
    losses, metrics = load_loss(settings)(batch, settings)
    clipped = metrics.get("policy/clip_fraction", torch.zeros_like(mask))
    return losses.where(mask, 0).sum(0), (clipped & mask).any(0)


def batch_of(scores, groups=None, tokens=1, **fields):
    """One group unless told otherwise. A score of None is unscored."""
    defaults = {
        "scores": torch.tensor([score or 0.0 for score in scores], dtype=torch.float32),
        "scored": torch.tensor([score is not None for score in scores]),
        "groups": torch.tensor(groups or [0] * len(scores)),
        "mask": torch.ones(len(scores), tokens, dtype=torch.bool),
        "token_rewards": torch.zeros(len(scores), tokens),
    }
    return EstimatorInput(**(defaults | fields))


def random_batch(seed):
    """Shuffled groups of uneven size, tied and unscored completions, and masks with holes that hide NaNs."""
    torch.manual_seed(seed)
    rows, tokens = int(torch.randint(1, 25, ())), int(torch.randint(1, 40, ()))
    mask = (torch.arange(tokens) <= torch.randint(tokens, (rows, 1))) & (torch.rand(rows, tokens) > 0.25)
    mask[torch.arange(rows), torch.randint(tokens, (rows,))] = True
    scored = torch.rand(rows) > 0.2
    scores = torch.randn(rows) if seed % 2 else torch.randint(2, (rows,)) * 0.35
    return EstimatorInput(
        scores=scores.where(scored, torch.nan),
        scored=scored,
        groups=torch.randint(6, (rows,)) * 10**10 + 7,
        mask=mask,
        token_rewards=(torch.randn(rows, tokens) / 10).where(mask, torch.nan),
        values=torch.randn(rows, tokens).where(mask, torch.nan),
    )


def assert_near(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), atol=tolerance, rtol=0)
