"""AdamW, with its state in 32 bits, in 8, or in CPU memory."""

import weakref
from typing import Any

import torch
from torch import nn

from rlhf.config.schema.train import OptimizationConfig
from rlhf.errors import UserError

MOMENTS = ("exp_avg", "exp_avg_sq")


class OffloadedAdamW(torch.optim.AdamW):
    """Keeps its moments in CPU memory. The GPU still does the arithmetic, one weight at a time, to the same bits."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        [group] = self.param_groups
        weights = group["params"]
        try:
            for weight in weights:
                state = self.state[weight]
                pinned = {name: state[name] for name in state.keys() & MOMENTS}  # Pinning is slow, so these are kept.
                state |= {name: moment.to(weight.device, non_blocking=True) for name, moment in pinned.items()}
                group["params"] = [weight]
                super().step()
                state |= {name: moment.copy_(state[name], non_blocking=True) for name, moment in pinned.items()}
                self.offload(weight)
        finally:
            group["params"] = weights
        torch.cuda.synchronize(weights[0].device)  # A checkpoint may read the moments next.

    def offload(self, weight: nn.Parameter) -> None:
        """For moments that are new, or just loaded."""
        state = self.state[weight]
        for name in state.keys() & MOMENTS:
            if state[name].is_cuda:
                pinned = torch.empty(weight.shape, dtype=weight.dtype).pin_memory()
                state[name] = pinned.copy_(state[name], non_blocking=True)


def make_optimizer(
    module: nn.Module, config: OptimizationConfig, lr: float, *, offload: bool = False
) -> torch.optim.Optimizer:
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    settings: dict[str, Any] = {"lr": lr, "betas": config.betas, "eps": config.eps, "weight_decay": config.weight_decay}
    if config.optimizer == "adamw":
        kind = OffloadedAdamW if offload else torch.optim.AdamW
        return kind(weights, **settings, fused=True)
    if hasattr(weights[0], "to_local"):
        raise UserError("train.optimizer: adamw_8bit cannot be sharded. Use train.sharding=ddp, or adamw.")
    try:
        from bitsandbytes.optim import AdamW8bit
    except ImportError as error:
        raise UserError("train.optimizer: adamw_8bit needs `pip install bitsandbytes`.") from error
    optimizer = AdamW8bit(weights, **settings)
    _keep_embeddings_in_32_bits(optimizer, module)
    return optimizer


def _keep_embeddings_in_32_bits(optimizer: Any, module: nn.Module) -> None:
    """Rare and common tokens' gradients differ too much for 8 bits. A tied head is the same weight.

    This decides new state only: state from a checkpoint goes on in the width that it has.
    """
    for layer in module.modules():
        if isinstance(layer, nn.Embedding) and layer.weight.requires_grad:
            optimizer.mng.override_config(layer.weight, "optim_bits", 32)
            # bitsandbytes keeps overrides for the whole process by `id`, which a later run's weight could get.
            weakref.finalize(optimizer, optimizer.mng.pid2config.pop, id(layer.weight), None)
