"""`torch.compile` on each layer, which fuses its norms, rotary embedding and activation in both passes.

The layers share their compiled code, and the number of tokens is left open, so a run compiles only at its start.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, autocast, nn
from torch.fx.experimental import _config as shape_config
from torch.utils._pytree import tree_leaves

from rlhf.models.backbone import Backbone
from rlhf.models.proofs import find_problem, relative_error

logger = logging.getLogger(__name__)

TOLERANCE = 0.1
"""Compiled code skips roundings that 16-bit code makes. A fault, such as a lost gradient, is far larger."""
RECOMPILE_LIMIT = 64  # Each model, kind of layer and mode of autograd has its own code, and torch's limit is 8.


def compile_layers(backbone: Backbone) -> None:
    """Copies of the model must be taken before. The plain path stays as transformers wrote it."""
    if not backbone.uses_packing:
        return
    backbone.is_compiled = True
    for layer in backbone.layers():
        for name, module in layer.named_modules():
            if name.endswith(".experts"):  # Their shapes depend on the routing.
                module.forward = torch.compiler.disable(module.forward)
        layer.forward = _CompiledLayer(layer, backbone)


@contextmanager
def _compiler_settings() -> Iterator[None]:
    """Set around each call: torch keeps them by thread, and a GPU's backward pass repeats layers in another one."""
    dynamo_config = torch._dynamo.config
    limit = max(dynamo_config.recompile_limit, RECOMPILE_LIMIT)
    with (
        # Under DDP torch would cut a layer's graph at the gradients' buckets, though one layer is small enough.
        dynamo_config.patch(recompile_limit=limit, optimize_ddp=False),
        # torch would take sizes that happen to be equal now for one and the same, and compile again when they part.
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield


class _CompiledLayer:
    """Proves itself on the first real inputs that it gets with gradients, and on the first without."""

    def __init__(self, layer: nn.Module, backbone: Backbone) -> None:
        self.layer = layer
        self.backbone = backbone
        self.plain = layer.forward
        self.compiled = torch.compile(self.plain, dynamic=True)
        self.proven_modes: set[bool] = set()
        """The values of `torch.is_grad_enabled()` under which it has agreed with the plain layer."""

    def __call__(self, hidden: Tensor, *args: object, **kwargs: object) -> object:
        with_gradients = torch.is_grad_enabled()
        if with_gradients and not hidden.requires_grad:  # Or LoRA's first layer would need code of its own.
            hidden = hidden.detach().requires_grad_()

        def run(forward: Callable[..., object], hidden: Tensor) -> object:
            return forward(hidden, *args, **kwargs)

        with _compiler_settings():
            if self.backbone.is_compiled and with_gradients not in self.proven_modes:
                self._prove(partial(run, self.compiled), partial(run, self.plain), hidden)
            # A layer that has run compiled stays so: a backward pass may repeat it, and must find the same tensors.
            return run(self.compiled if with_gradients in self.proven_modes else self.plain, hidden)

    def _prove(self, compiled: Callable[[Tensor], object], plain: Callable[[Tensor], object], hidden: Tensor) -> None:
        def compare() -> str | None:
            error = relative_error(self._results(compiled, hidden), self._results(plain, hidden))
            return None if error < TOLERANCE else f"one differs from the plain layer by {error:.2g}"

        if problem := find_problem(compare):
            logger.warning("Going on without compiled layers, which is slower: %s.", problem)
            self.backbone.is_compiled = False
        else:
            self.proven_modes.add(torch.is_grad_enabled())

    def _results(self, forward: Callable[[Tensor], object], hidden: Tensor) -> list[Tensor]:
        """The output and, with gradients, those of the input and of the weights. It leaves no trace in the pass."""
        hidden = hidden.detach().requires_grad_(hidden.requires_grad)
        # With hooks of its own, activation checkpointing does not count these tensors among the pass's.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            output = tree_leaves(forward(hidden))[0]
        if not output.requires_grad:
            return [output]

        weights = [weight for weight in self.layer.parameters() if weight.requires_grad]
        with autocast(output.device.type, enabled=False):
            gradients = torch.autograd.grad(output, [hidden, *weights], _upstream(output), materialize_grads=True)
        results = [output.detach(), *(gradient for gradient in gradients if gradient.dim() > 1)]
        # Some gradients, such as that of the keys' bias, are nearly all rounding, so the small ones go together.
        if vectors := [gradient for gradient in gradients if gradient.dim() == 1]:
            results.append(torch.cat(vectors))
        return results


def _upstream(output: Tensor) -> Tensor:
    """A gradient for the output. Small, so that fp16 can sum it over many tokens."""
    generator = torch.Generator(output.device).manual_seed(0)
    return output.new_empty(output.shape).normal_(std=1 / 64, generator=generator)
