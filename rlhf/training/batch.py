"""A step's completions as tensors. Every process holds the whole batch, so every statistic over it is global."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf.types import Completion, Group


@dataclass(frozen=True)
class Batch:
    """N completions of up to T tokens, on the CPU."""

    rows: list[tuple[Group, Completion]]
    groups: Tensor
    """[N] each completion's draw."""
    mask: Tensor
    """[N, T] the tokens that the policy wrote."""
    sampled: Tensor
    """[N, T] the sampler's log-probabilities."""
    old: Tensor
    """[N, T] the same, or the trainer's if they were recomputed."""
    ref: Tensor | None = None
    values: Tensor | None = None

    @classmethod
    def of(cls, groups: Sequence[Group]) -> "Batch":
        rows = [(group, completion) for group in groups for completion in group.completions]
        sampled = pad_sequence([torch.tensor(completion.logprobs) for _, completion in rows], batch_first=True)
        mask = torch.arange(sampled.shape[1]) < torch.tensor([len(completion.ids) for _, completion in rows])[:, None]
        return cls(rows, torch.tensor([group.draw for group, _ in rows]), mask, sampled, old=sampled)

    def spread(self, per_completion: Sequence[Tensor]) -> Tensor:
        """[N, T] from each completion's values, one for every token under the mask."""
        return torch.zeros_like(self.sampled).masked_scatter_(self.mask, torch.cat(list(per_completion)))


@dataclass(frozen=True)
class Experience:
    batch: Batch
    scored: Tensor
    """[N] bool. The others are in no statistic and add no gradient."""
    advantages: Tensor
    returns: Tensor | None

    @property
    def trained(self) -> Tensor:
        """[N, T] the tokens that count."""
        return self.batch.mask & self.scored[:, None]
