"""`torch.compile` on each layer, which fuses its norms, rotary embedding and activation in both passes.

The layers share their compiled code, and the number of tokens is left open, so a run compiles only at its start.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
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
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, RECOMPILE_LIMIT)
    for layer in backbone.layers():
        for name, module in layer.named_modules():
            if name.endswith(".experts"):  # Their shapes depend on the routing.
                module.forward = torch.compiler.disable(module.forward)
        layer.forward = _CompiledLayer(layer, backbone)


class _CompiledLayer:
    """Proves itself on the first real inputs that it gets with gradients, and on the first without."""

    def __init__(self, layer: nn.Module, backbone: Backbone) -> None:
        self.layer, self.backbone, self.plain = layer, backbone, layer.forward
        self.compiled = torch.compile(self.plain, dynamic=True)
        self.proven: set[bool] = set()

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        with_gradients = torch.is_grad_enabled()
        if with_gradients and not hidden.requires_grad:  # Or LoRA's first layer would need code of its own.
            hidden = hidden.detach().requires_grad_()
        if self.backbone.is_compiled and with_gradients not in self.proven:
            if problem := find_problem(lambda: self._problem(hidden, args, kwargs)):
                logger.warning("Going on without compiled layers, which is slower: %s.", problem)
                self.backbone.is_compiled = False
            else:
                self.proven.add(with_gradients)
        # A layer that has run compiled stays so: a backward pass may repeat it, and must find the same tensors.
        return (self.compiled if with_gradients in self.proven else self.plain)(hidden, *args, **kwargs)

    def _problem(self, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        # torch would take sizes that happen to be equal now for one and the same, and compile again when they part.
        with shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            found = self._results(self.compiled, hidden, args, kwargs)
        expected = self._results(self.plain, hidden, args, kwargs)
        error = relative_error(found, expected)
        return None if error < TOLERANCE else f"one differs from the plain layer by {error:.2g}"

    def _results(
        self, forward: Callable[..., Any], hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Tensor]:
        """The output and, with gradients, those of the input and of the weights. It leaves no trace in the pass."""
        hidden = hidden.detach().requires_grad_(hidden.requires_grad)
        # With hooks of its own, activation checkpointing does not count these tensors among the pass's.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            output = tree_leaves(forward(hidden, *args, **kwargs))[0]
        if not output.requires_grad:
            return [output]
        weights = [weight for weight in self.layer.parameters() if weight.requires_grad]
        with torch.autocast(output.device.type, enabled=False):
            gradients = torch.autograd.grad(output, [hidden, *weights], _upstream(output), materialize_grads=True)
        # Some gradients, such as that of the keys' bias, are nearly all rounding, so the small ones go together.
        matrices = [gradient for gradient in gradients if gradient.dim() > 1]
        vectors = [gradient for gradient in gradients if gradient.dim() == 1]
        return [output.detach(), *matrices, *([torch.cat(vectors)] if vectors else [])]


def _upstream(output: Tensor) -> Tensor:
    """Small, so that fp16 can sum it over many tokens."""
    return output.new_empty(output.shape).normal_(std=1 / 64, generator=torch.Generator(output.device).manual_seed(0))
