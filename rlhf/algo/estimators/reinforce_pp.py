"""REINFORCE++: scores standardised across the whole batch, so it needs neither groups nor a critic."""

from dataclasses import replace

import torch
from torch import Tensor

from rlhf.algo.discounting import discounted_sum, last_token
from rlhf.algo.types import Estimate, EstimatorInput, EstimatorSettings


def estimate(batch: EstimatorInput, settings: EstimatorSettings) -> Estimate:
    if batch.turn_rewards is not None and batch.turn_rewards.where(~last_token(batch.mask), 0).any():
        return Estimate(_by_turn(batch, settings))
    pooled = replace(batch, groups=torch.zeros_like(batch.groups))
    if settings.normalize:
        outcomes = pooled.standardize(batch.scores, settings.eps, settings.std_correction)
    else:
        outcomes = pooled.center(batch.scores)
    return Estimate(batch.reward_to_go(outcomes, settings.gamma))


def _by_turn(batch: EstimatorInput, settings: EstimatorSettings) -> Tensor:
    """The same for rewards that come along the way: what is standardised is the score still to come at each token.

    Every episode weighs the same in the mean and the variance, as it does above.
    """
    rewards, trained = batch.scores_by_turn().double(), batch.trained
    to_come = discounted_sum(rewards, trained, 1.0)
    weights = trained.double() / trained.sum(1, keepdim=True).clamp(min=1)
    episodes = int(batch.scored.sum())
    mean = (weights * to_come).sum() / max(episodes, 1)
    rewards = rewards - mean * last_token(batch.mask)
    if settings.normalize:
        variance = (weights * (to_come - mean).square()).sum() / max(episodes - settings.std_correction, 1)
        rewards = rewards / (variance.sqrt() + settings.eps)
    return discounted_sum(batch.token_rewards + rewards.to(batch.scores), trained, settings.gamma)
