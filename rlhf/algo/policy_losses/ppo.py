"""PPO-clip: a token is pushed along its advantage until its ratio reaches a bound."""

import torch

from rlhf.algo.losses import LossInput, LossOutput, LossSettings, importance_ratio


def loss(batch: LossInput, settings: LossSettings) -> LossOutput:
    ratio, advantages = importance_ratio(batch, settings.ratio), batch.advantages
    # Of `min(ratio * A, clip(ratio) * A)`, only the bound on the side that A pushes towards can bind.
    limited = torch.where(
        advantages > 0,
        ratio.clamp(max=1 + settings.clip_high),
        ratio.clamp(min=1 - settings.clip_low, max=settings.dual_clip),
    )
    is_clipped = (limited != ratio) & (advantages != 0)
    return -advantages * limited, {"policy/clip_fraction": is_clipped}
