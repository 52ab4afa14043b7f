"""A hybrid model mixes tokens outside attention in two kinds of function: a short convolution and a scan.

transformers has no way to register others for them, so we stand in for them by name. Outside a pass of ours they do
what they did before.
"""

import inspect
import math
import sys
import threading
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from rlhf.kernels.types import Convolution, Recur, Scan

FLA_FUNCTIONS = {
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
}
"""transformers hands these to flash-linear-attention as soon as that is installed."""

_running = threading.local()
"""Its `recur` is that of the layer that is running. The compiler can follow this, and not a `ContextVar`."""


def route_recurrences(layers: list[nn.Module]) -> None:
    """From now on, a layer that is given `rlhf_recur` hands it the convolutions and scans that we know."""
    for layer in layers:
        mixers = _mixers(layer)
        for mixer in mixers:
            _stand_in(vars(sys.modules[type(mixer).__module__]))
        if mixers:
            layer.forward = partial(_routed, layer.forward)


def keep_fla_to_16_bits(model: nn.Module) -> None:
    """Its kernels fail on a CPU and round float32 to TF32, so there transformers' own functions stay in use."""
    if not find_spec("fla"):
        return
    for mixer in _mixers(model):
        namespace = vars(sys.modules[type(mixer).__module__])
        for name in FLA_FUNCTIONS & namespace.keys():
            function = namespace[name]
            if not isinstance(function, _StandIn | partial):
                namespace[name] = partial(_fla_in_16_bits, function, _torch_version(function))


def _torch_version(function: Callable[..., object]) -> Callable[..., object]:
    """What transformers' decorators wrap. Where the `kernels` package is installed, the outermost makes a module."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def _fla_in_16_bits(
    fla: Callable[..., object], plain: Callable[..., object], query: Tensor, *args: object, **kwargs: object
) -> object:
    suits_fla = query.is_cuda and query.dtype != torch.float32
    return (fla if suits_fla else plain)(query, *args, **kwargs)


def _mixers(parent: nn.Module) -> list[nn.Module]:
    return [module for module in parent.modules() if any(isinstance(child, nn.Conv1d) for child in module.children())]


def state_size(module: nn.Module) -> int:
    """The values that one sequence's state takes in this module itself."""
    if isinstance(module, nn.Conv1d):
        return module.in_channels * (module.kernel_size[0] - 1)
    for names in (("num_v_heads", "head_k_dim", "head_v_dim"), ("num_heads", "ssm_state_size", "head_dim")):
        if all(hasattr(module, name) for name in names):
            return math.prod(getattr(module, name) for name in names)
    return 0


def _routed(forward: Callable[..., object], *args: object, rlhf_recur: Recur | None = None, **kwargs: object) -> object:
    """Around each layer and not around the pass, since a backward pass may run a layer again."""
    _running.recur = rlhf_recur
    try:
        return forward(*args, **kwargs)
    finally:
        _running.recur = None


class _StandIn:
    def __init__(self, theirs: Callable[..., object], ours: Callable[..., object]) -> None:
        self.theirs, self.ours = theirs, ours

    def __call__(self, *args: object, **kwargs: object) -> object:
        recur = getattr(_running, "recur", None)
        return self.theirs(*args, **kwargs) if recur is None else self.ours(recur, *args, **kwargs)


def _stand_in(namespace: dict[str, Callable[..., object]]) -> None:
    ours: dict[str, Callable[..., object]] = {
        "causal_conv1d_fn": _convolution,
        "torch_chunk_gated_delta_rule": _gated_delta_rule,
        "mamba2_chunk_scan": _mamba2,
    }
    for name in ours.keys() & namespace.keys():
        if not isinstance(namespace[name], _StandIn):
            namespace[name] = _StandIn(namespace[name], ours[name])


def _convolution(
    recur: Recur,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: object,
) -> Tensor:
    """[1, channels, T] in and out."""
    if dilation != 1:
        raise NotImplementedError("its convolutions are dilated")
    output = recur(Convolution(hidden_states[0].T, weight))
    if bias is not None:
        output = output + bias
    if activation:
        output = ACT2FN[activation](output)
    return output.to(hidden_states.dtype).T[None]


def _gated_delta_rule(
    recur: Recur,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, None]:
    """As in Qwen 3.5 and Qwen3-Next. `g` is the log of the decay."""
    query, key = query[0].float(), key[0].float()
    if use_qk_l2norm_in_kernel:
        query, key = (vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for vectors in (query, key))
    output = recur(Scan(query * query.shape[-1] ** -0.5, key, value[0], g[0], beta[0]))
    return output.to(value.dtype)[None], None


def _mamba2(
    recur: Recur,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    dt_softplus: bool,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **_: object,
) -> Tensor:
    """The letters are the Mamba 2 paper's: C is a query, B a key, A a rate of decay and dt the size of a step."""
    inputs = hidden_states[0].float()
    step = dt[0].float() + dt_bias
    step = (F.softplus(step) if dt_softplus else step).clamp(*dt_limit)
    output = recur(Scan(C[0], B[0], inputs * step[..., None], A * step, beta=None))
    return (output + D[:, None] * inputs)[None]
