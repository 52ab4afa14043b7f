"""The model that a sampler reads. It follows the trainer's weights, and shares those that are already as it wants."""

import torch
from torch import nn

from rlhf.kernels.decoding import Kernels
from rlhf.models.policy import Policy
from rlhf.models.quantization import is_quantized
from rlhf.runtime.runtime import Runtime
from rlhf.runtime.tensors import whole
from rlhf.sampling.fusable_layers import fusable_layers
from rlhf.sampling.fused_layer import FusedLayer
from rlhf.sampling.projection import Projection, is_linear
from rlhf.sampling.stand_ins import copy_with, load_stand_ins, stand_ins


class SamplerWeights:
    """Made before the trainer's model is sharded or compiled. Decoding then casts nothing and runs no collective."""

    @torch.no_grad()
    def __init__(self, trained: Policy, runtime: Runtime, fused_with: Kernels | None = None) -> None:
        """With kernels, LoRA is merged, and the layers that can be are fused. Without, they stay the model's own."""
        if is_quantized(trained):  # Merging would make the unquantised copy that there is no room for.
            fused_with = None
        self._trained = trained
        self._runtime = runtime
        is_cpu_float32 = (runtime.device.type, runtime.dtype) == ("cpu", torch.float32)
        self._for_onednn = fused_with is not None and is_cpu_float32 and torch.backends.mkldnn.is_available()

        replacements = stand_ins(trained.model.base_model, fused_with) if fused_with else {}
        head = trained.model.get_output_embeddings()
        if self._for_onednn and is_linear(head):
            replacements[head] = Projection([head])
        self.policy = copy_with(trained, replacements)
        self.policy.awaits_sharding = False
        self._changing_copies = self._copy_weights()
        self.policy.to(runtime.device)  # The buffers.
        if fused_with:
            self._fuse_layers(fused_with)

    @torch.no_grad()
    def load(self) -> None:
        """Every process must call this together."""
        for name, copy in self._changing_copies.items():
            copy.copy_(whole(self._trained.get_parameter(name)))
        runtime = self._runtime
        may_share = not runtime.sharded
        load_stand_ins(self.policy, runtime.dtype, runtime.device, may_share=may_share, for_onednn=self._for_onednn)

    def release(self) -> None:
        for module in self.policy.modules():
            if isinstance(module, Projection):
                module.release()

    def _copy_weights(self) -> dict[str, nn.Parameter]:
        """Of those that have no stand-in and cannot be shared. Returns the ones that change, by name."""
        runtime = self._runtime
        copies: dict[nn.Parameter, nn.Parameter] = {}
        trained = {}
        for name, weight in list(self.policy.named_parameters(remove_duplicate=False)):
            if weight.dtype == runtime.dtype and not runtime.sharded:
                continue
            if weight not in copies:  # Tied weights stay tied.
                converted = weight.to(runtime.device, runtime.dtype, copy=True)
                copies[weight] = nn.Parameter(converted, requires_grad=False)
                if weight.requires_grad:
                    trained[name] = copies[weight]
            owner, _, attribute = name.rpartition(".")
            setattr(self.policy.get_submodule(owner), attribute, copies[weight])
        return trained

    def _fuse_layers(self, kernels: Kernels) -> None:
        names = {module: name for name, module in self._trained.named_modules()}
        for layer, spec in fusable_layers(self._trained, self._runtime.device).items():
            own_layer = self.policy.get_submodule(names[layer])
            self.policy.set_submodule(names[layer], FusedLayer(own_layer, spec, kernels))
