"""The replay buffer: one step's experience, dealt out in minibatches."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from rlhf.algo.distillation import teacher_advantages
from rlhf.algo.estimation import whiten
from rlhf.config.schema.algo import AlgoConfig
from rlhf.runtime.seeds import derive_seed
from rlhf.training.batch import Experience


class ReplayBuffer:
    def __init__(self, experience: Experience, algo: AlgoConfig) -> None:
        if algo.whiten:  # An estimator's baseline compares answers to one prompt. This compares across prompts.
            whitened = whiten(experience.advantages, experience.trained, algo.whiten_std_correction)
            experience = replace(experience, advantages=whitened)
        batch = experience.batch
        if batch.teacher is not None:  # After whitening, which would keep the teacher's term from fading to 0.
            from_teacher = teacher_advantages(batch.teacher, batch.old, experience.trained)
            experience = replace(experience, advantages=experience.advantages + algo.distill.coef * from_teacher)
        if experience.failed is not None:  # Last, since a critic, a batch's baseline or whitening can each lift them.
            is_lifted = experience.failed[:, None] & (experience.advantages > 0)
            experience = replace(experience, advantages=experience.advantages.masked_fill(is_lifted, 0))
        self.experience = experience

    def minibatches(self, epochs: int, count: int, seed: int, step: int) -> Iterator[Tensor]:
        """The scored rows of each minibatch. Groups stay whole, and the cut does not depend on the processes."""
        groups, scored = self.experience.batch.groups, self.experience.scored
        draws = groups.unique().tolist()
        for epoch in range(epochs):
            order = torch.tensor(sorted(draws, key=lambda draw: derive_seed(seed, "deal", step, epoch, draw)))
            for chosen in order.tensor_split(count):
                rows = (torch.isin(groups, chosen) & scored).nonzero().squeeze(1)
                if len(rows):
                    yield rows
