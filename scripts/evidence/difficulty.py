"""How an estimator shares out its advantages between hard, middling and easy prompts."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from rlhf.algo.estimation import Estimator
from rlhf.algo.types import EstimatorInput
from rlhf.config.schema import EstimatorConfig
from rlhf.runs.folder import RunFolder, by_step
from rlhf.runs.history import RunHistory
from rlhf.runs.jsonl import read_records

KINDS = ("hard", "middling", "easy")
"""By the third of 0 to 1 in which a group's mean score lies."""


def read_groups(runs: Sequence[RunHistory]) -> list[list[float]]:
    """The scores of every group that the runs trained on."""
    groups = defaultdict(list)
    for run in runs:
        for path in by_step(RunFolder(run.folder).rollouts, ".jsonl").values():
            for completion in read_records(path):
                groups[path, completion["group"]].append(completion["score"])
    return list(groups.values())


def shares(estimator: Estimator, groups: list[list[float]]) -> list[float]:
    """Of the advantages' summed sizes, the part that each of `KINDS` gets."""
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
    weights = estimator(batch, EstimatorConfig()).advantages.view(count, size).abs().sum(1)
    kinds = (scores.mean(1) * len(KINDS)).long().clamp(max=len(KINDS) - 1)
    return [float(weights[kinds == kind].sum() / weights.sum()) for kind in range(len(KINDS))]
