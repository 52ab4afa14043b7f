"""The kernels of a decoding step, as one set in plain torch and one in Triton."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from rlhf.kernels.layers import Activation, gated, rms_norm
from rlhf.kernels.logits import Scaling, draw_rows
from rlhf.kernels.paged_attention import PagedAttention
from rlhf.kernels.states import StateSteps
from rlhf.kernels.types import Norm


class Kernels(NamedTuple):
    """The plain versions say what each one does."""

    rms_norm: Callable[[Tensor, Norm, Tensor | None], Tensor]
    gated: Callable[[Tensor, Activation], Tensor]
    attention: type[PagedAttention]
    draw_rows: Callable[[Tensor, Scaling, Tensor, Tensor, Tensor], Tensor]
    state_steps: type[StateSteps]


def torch_kernels() -> Kernels:
    return Kernels(rms_norm, gated, PagedAttention, draw_rows, StateSteps)


def triton_kernels() -> Kernels:
    """These never wait for the device, so a graph can capture them. Raises ImportError without Triton."""
    from rlhf.kernels.triton import layers, logits
    from rlhf.kernels.triton.paged_attention import TritonPagedAttention
    from rlhf.kernels.triton.states import TritonStateSteps

    return Kernels(layers.rms_norm, layers.gated, TritonPagedAttention, logits.draw_rows, TritonStateSteps)
