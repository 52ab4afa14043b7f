"""Advantages whose gradient is, on average, exactly that of the expected return. Estimators are measured against it."""

import torch

from rlhf.algo.groups import count
from rlhf.algo.types import Estimate, EstimatorInput, EstimatorSettings


def unbiased_estimate(batch: EstimatorInput, settings: EstimatorSettings) -> Estimate:
    """Every token gets its completion's whole return, less the mean of the others in its group.

    A completion that is alone in its group is set against all the others in the batch. The loss must add up tokens
    without regard to lengths, as the `constant` aggregation does.
    """
    returns = (batch.scores + batch.token_rewards.sum(1)).where(batch.scored, 0)
    peers = count(batch.scored, batch.groups) - 1
    of_group = (batch.group_mean(returns) * (peers + 1) - returns) / peers.clamp(min=1)
    of_batch = (returns.sum() - returns) / (batch.scored.sum() - 1).clamp(min=1)
    advantages = returns - torch.where(peers > 0, of_group, of_batch)
    return Estimate(advantages[:, None] * batch.trained)
