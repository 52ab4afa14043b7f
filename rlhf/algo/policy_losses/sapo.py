"""SAPO: a sigmoid in place of the clip, so the gradient fades as the ratio leaves 1."""

import torch

from rlhf.algo.losses import LossInput, LossOutput, LossSettings, importance_ratio


def loss(batch: LossInput, settings: LossSettings) -> LossOutput:
    ratio = importance_ratio(batch, settings.ratio)
    tau = torch.where(batch.advantages > 0, settings.sapo_tau_positive, settings.sapo_tau_negative)
    gate = torch.sigmoid(tau * (ratio - 1)) * 4 / tau  # Its slope at a ratio of 1 is 1.
    return -gate * batch.advantages, {}
