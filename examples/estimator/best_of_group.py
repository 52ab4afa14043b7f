"""An estimator turns the scores of a batch into advantages."""

from rlhf import Estimate, EstimatorInput


def estimate(batch: EstimatorInput, settings) -> Estimate:
    """Pushes towards the best completion of each group, and away from all the others alike."""
    same_group = batch.groups[:, None] == batch.groups[None, :]
    scores_more = batch.scores[None, :] > batch.scores[:, None]
    is_beaten = (same_group & scores_more & batch.scored[None, :]).any(dim=1)
    is_best = (batch.scored & ~is_beaten).float()

    outcomes = batch.standardize(is_best)
    advantages = batch.reward_to_go(outcomes, settings.gamma)
    return Estimate(advantages, metrics={"best_share": is_best.mean()})
