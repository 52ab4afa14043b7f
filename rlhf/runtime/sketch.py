"""Short stand-ins for gradients, which keep their lengths and the angles between them."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlhf.runtime.distributed.parallel import local
from rlhf.runtime.runtime import Runtime
from rlhf.runtime.seeds import derive_seed

SKETCH_SIZE = 65_537
"""A squared length is off by about the root of 2 over this, or 0.6%. A prime keeps a matrix's columns apart."""


class CountSketch(torch.optim.Optimizer):
    """Takes an optimiser's place, and changes no weight. Its step makes a count sketch of the gradient.

    Each entry of the gradient gets a random sign, and is added to one of the sketch's places in turn.
    """

    def __init__(self, weights: Iterable[nn.Parameter], runtime: Runtime, size: int = SKETCH_SIZE) -> None:
        self._weights, self._runtime = list(weights), runtime
        super().__init__(self._weights, {"lr": 0.0})
        self._size = min(size, sum(weight.numel() for weight in self._weights))
        shard = runtime.processes.rank if runtime.sharded else 0
        generator = torch.Generator().manual_seed(derive_seed("sketch", shard))
        self._signs = [_random_signs(local(weight.detach()), generator) for weight in self._weights]
        self._sketch = torch.zeros(self._size, device=runtime.device)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        place = 0
        for weight, signs in zip(self._weights, self._signs, strict=True):
            assert weight.grad is not None
            signed = local(weight.grad).flatten() * signs
            end = (place + len(signed)) % self._size
            rounds = functional.pad(signed, (place, -end % self._size)).view(-1, self._size)
            self._sketch += rounds.sum(0)
            place = end

    def take(self) -> Tensor:
        """The sketch of the steps since the last call, on the CPU. Every process must call this together."""
        sketch, self._sketch = self._sketch.cpu(), torch.zeros_like(self._sketch)
        return torch.stack(self._runtime.processes.gather(sketch)).sum(0) if self._runtime.sharded else sketch


def _random_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    bits = torch.randint(2, (like.numel(),), generator=generator, dtype=torch.int8)
    return (2 * bits - 1).to(like.device)
