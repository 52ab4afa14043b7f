"""AdamW, with its state in 32 bits or in 8."""

import weakref
from typing import Any

import torch
from torch import nn

from rlhf.config.schema import OptimizationConfig
from rlhf.errors import UserError


def make_optimizer(module: nn.Module, config: OptimizationConfig, lr: float) -> torch.optim.Optimizer:
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    settings: dict[str, Any] = {"lr": lr, "betas": config.betas, "eps": config.eps, "weight_decay": config.weight_decay}
    if config.optimizer == "adamw":
        return torch.optim.AdamW(weights, **settings, fused=True)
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
