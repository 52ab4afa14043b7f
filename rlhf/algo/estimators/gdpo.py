"""GDPO: each reward source is standardised by itself, so that one with a large scale cannot drown the others."""

import torch

from rlhf.algo.types import Estimate, EstimatorInput, EstimatorSettings


def estimate(batch: EstimatorInput, settings: EstimatorSettings) -> Estimate:
    batch = batch.with_peers()
    total, penalties = torch.zeros_like(batch.scores), batch.scores
    for source, weight in batch.weights.items():
        rewards = batch.rewards[source]
        total = total + weight * batch.standardize(rewards, settings.eps, settings.std_correction)
        penalties = penalties - weight * rewards.nan_to_num(0)
    # What the score holds beside its sources, such as a length penalty, counts at its own scale.
    total = total + batch.center(penalties)

    # Every group's mean is 0 by now, and so is the batch's. Not subtracting it keeps an equal group at exactly 0.
    degrees_of_freedom = (batch.scored.sum() - settings.std_correction).clamp(min=1)
    std = (total.double().square().sum() / degrees_of_freedom).sqrt()
    outcomes = (total / (std + settings.eps)).where(std != 0, 0)
    return Estimate(batch.reward_to_go(outcomes, settings.gamma))
