"""LoRA through peft."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from rlhf.config.schema import LoraConfig
from rlhf.errors import UserError
from rlhf.models.loading import seeded


def head_names(model: Any) -> list[str]:
    """The small heads of a critic or a reward model, which are trained whole. A language-model head is not one."""
    others = (model.base_model, model.get_output_embeddings())
    return [name for name, child in model.named_children() if child not in others and list(child.parameters())]


def _is_adaptable(module: nn.Module) -> bool:
    """Some routers inherit from `nn.Linear` but return several tensors."""
    return isinstance(module, nn.Linear | Conv1D) and not type(module).__name__.endswith("Router")


def add_lora(model: Any, config: LoraConfig, seed: int, **peft_options: Any) -> Any:
    """Changes `model` in place, and returns peft's wrapper around it, which only saving and merging need."""
    import peft

    body = set(getattr(model.base_model, "language_model", model.base_model).modules())  # Not a vision tower.
    linear = {name: module for name, module in model.named_modules() if module in body and _is_adaptable(module)}
    for target in config.targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise UserError(f"model.lora.targets: the model's body has no linear layer {target!r}. It has {known}.")
    suffixes = tuple(f".{target}" for target in config.targets or ())
    targets = [name for name in linear if not suffixes or f".{name}".endswith(suffixes)]

    heads = [getattr(model, name) for name in head_names(model)]
    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        lora_dropout=config.dropout,  # Off outside `lora_dropout`, since the model stays in evaluation mode.
        target_modules=targets,
        fan_in_fan_out=isinstance(linear[targets[0]], Conv1D),
        **peft_options,
    )
    try:
        with seeded(seed, "lora"):
            wrapper = peft.get_peft_model(model, settings)
    except ValueError as error:
        raise UserError(f"model.lora.targets: peft cannot adapt these layers. Name others. It says: {error}") from error
    for head in heads:
        head.float().requires_grad_()
    return wrapper.eval()


@contextmanager
def lora_dropout(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Turns on the adapters' dropout and no other. It must span the backward pass too, which may recompute layers.

    `seed_dropout` picks the masks. The caller's generators are left as they were.
    """
    dropouts = [module for name, module in model.named_modules() if name.endswith(".lora_dropout")]
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        for dropout in dropouts:
            dropout.train()
        try:
            yield
        finally:
            for dropout in dropouts:
                dropout.eval()


def seed_dropout(seed: int, device: torch.device) -> None:
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def without_lora(model: nn.Module) -> Iterator[None]:
    """The starting model, with no second copy. peft's own switch flips `requires_grad`, which FSDP2 cannot follow."""
    from peft.tuners.lora import LoraLayer

    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.set_scale("default", 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)
