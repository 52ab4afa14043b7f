"""The kernels of a decoding step, as one set in plain torch and one in Triton."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from rlhf.kernels import drawing, layers, paged_attention
from rlhf.kernels.cache import Cache, Plan


class Attention(Protocol):
    """`PagedAttention` says what these mean."""

    span_rows: int
    parallel_spans: int

    def load(self, plan: Plan) -> None: ...

    def at(self, positions: Tensor) -> Callable[..., Tensor]: ...


class Kernels(NamedTuple):
    rms_norm: Callable[..., Tensor]
    gated: Callable[..., Tensor]
    attention: Callable[[Cache], Attention]
    draw_rows: Callable[..., Tensor]


def torch_kernels() -> Kernels:
    return Kernels(layers.rms_norm, layers.gated, paged_attention.PagedAttention, drawing.draw_rows)


def triton_kernels() -> Kernels:
    """These never wait for the device, so a graph can capture them. Raises ImportError without Triton."""
    from rlhf.kernels.triton import drawing, layers, paged_attention

    return Kernels(layers.rms_norm, layers.gated, paged_attention.PagedAttention, drawing.draw_rows)
