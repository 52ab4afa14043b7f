"""Runs a model of 16-bit weights in float32. Layers are widened one at a time, which loses nothing and fits."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn


@contextmanager
def widened(model: nn.Module, layers: Iterable[nn.Module]) -> Iterator[None]:
    """Each weight then gets its own tensor back, so one that was mapped from a file still is."""
    originals: dict[nn.Parameter, Tensor] = {}

    def widen(weights: set[nn.Parameter], *_hook_arguments: object) -> None:
        for weight in weights:
            if weight.dtype != torch.float32:  # An outer `widened` may have come first.
                originals[weight] = weight.data
                weight.data = weight.data.float()

    def restore(weights: set[nn.Parameter], *_hook_arguments: object) -> None:
        for weight in weights & originals.keys():
            weight.data = originals.pop(weight)

    with ExitStack() as stack:
        outside_layers = {weight for weight in model.parameters() if weight.dtype in (torch.bfloat16, torch.float16)}
        for layer in layers:
            in_layer = outside_layers & set(layer.parameters())
            outside_layers -= in_layer
            stack.enter_context(layer.register_forward_pre_hook(partial(widen, in_layer)))
            stack.enter_context(layer.register_forward_hook(partial(restore, in_layer), always_call=True))
        stack.callback(restore, outside_layers)
        widen(outside_layers)
        yield
