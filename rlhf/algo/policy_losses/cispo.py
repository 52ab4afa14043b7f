"""CISPO: the ratio is capped and held constant, so a clipped token keeps its gradient."""

from rlhf.algo.losses import LossInput, LossOutput, LossSettings, importance_ratio


def loss(batch: LossInput, settings: LossSettings) -> LossOutput:
    ratio = importance_ratio(batch, settings.ratio).detach()
    weight = ratio.clamp(max=settings.cispo_cap)
    is_capped = (weight != ratio) & (batch.advantages != 0)
    return -weight * batch.advantages * batch.logprobs, {"policy/clip_fraction": is_capped}
