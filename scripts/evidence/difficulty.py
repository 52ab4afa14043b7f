"""How an estimator shares out its advantages between hard, middling and easy prompts."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlhf.algo.types import Estimate, EstimatorInput
from rlhf.config.schema.algo import EstimatorConfig
from rlhf.runs.folder import RunFolder
from rlhf.runs.logs import RunHistory, dumps_by_step
from rlhf.runs.records import read_records

KINDS = ("hard", "middling", "easy")
"""By the third of 0 to 1 in which a group's mean score lies."""

Estimator = Callable[[EstimatorInput, EstimatorConfig], Estimate]


def read_groups(runs: Sequence[RunHistory]) -> list[list[float]]:
    """The scores of every group that the runs trained on."""
    groups = defaultdict(list)
    for run in runs:
        for path in dumps_by_step(RunFolder(run.folder).rollouts).values():
            for completion in read_records(path):
                groups[path, completion["group"]].append(completion["score"])
    return list(groups.values())


def advantage_sizes(estimator: Estimator, groups: list[list[float]]) -> Tensor:
    """For each group, the sum of its advantages' sizes."""
    scores = torch.tensor(groups)
    count, size = scores.shape
    one_token = torch.ones(count * size, 1, dtype=torch.bool)
    batch = EstimatorInput(
        scores=scores.flatten(),
        scored=one_token[:, 0],
        groups=torch.arange(count).repeat_interleave(size),
        mask=one_token,
        token_rewards=torch.zeros(count * size, 1),
    )
    return estimator(batch, EstimatorConfig()).advantages.view(count, size).abs().sum(1)


def shares(weights: Tensor, groups: list[list[float]]) -> list[float]:
    """Of the groups' weights, the part that each of `KINDS` has."""
    kinds = (torch.tensor(groups).mean(1) * len(KINDS)).long().clamp(max=len(KINDS) - 1)
    return [float(weights[kinds == kind].sum() / weights.sum()) for kind in range(len(KINDS))]
