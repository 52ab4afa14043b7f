"""The weights that a sampler reads: the trainer's own, or a copy that follows them."""

import torch

from rlhf.models.placement import frozen_copy
from rlhf.models.policy import Policy
from rlhf.runtime.engine import Runtime
from rlhf.runtime.tensors import whole


class SamplerWeights:
    """Made before the trainer's model is sharded. With a copy, decoding casts nothing and runs no collective."""

    def __init__(self, trained: Policy, runtime: Runtime) -> None:
        self._trained = trained
        casts = trained.model.get_input_embeddings().weight.dtype != runtime.dtype
        self.policy = frozen_copy(trained, runtime.dtype, runtime.device) if casts or runtime.sharded else trained

    @torch.no_grad()
    def refresh(self) -> None:
        if self.policy is not self._trained:
            copies = dict(self.policy.named_parameters())
            for name, weight in self._trained.named_parameters():
                if weight.requires_grad:
                    copies[name].copy_(whole(weight))
