"""The kernels of a decoding step, as one set in plain torch and one in Triton."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from rlhf.kernels import drawing, layers, paged_attention, states
from rlhf.kernels.cache import Cache, Plan
from rlhf.kernels.states import States
from rlhf.kernels.types import Attend, Norm, Recurrence, Scaling


class Attention(Protocol):
    """Attention over a cache's pages."""

    span_rows: int
    """The most rows in a span."""
    parallel_spans: int
    """How many spans it takes to keep the device busy. 0 if cutting long ones gains nothing."""

    def load(self, plan: Plan) -> None:
        """The plan of the passes that follow."""

    def at(self, positions: Tensor) -> Attend:
        """The attention function of one pass, whose rows stand at these positions."""


class StateSteps(Protocol):
    """A decoding step of a hybrid model's convolutions and scans."""

    def load(self, slots: list[int]) -> None:
        """Each row's slot in the steps that follow."""

    def __call__(self, number: int, call: Recurrence) -> Tensor:
        """The output of the model's call with this number. It advances the rows' states."""


class RmsNorm(Protocol):
    def __call__(self, hidden: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor: ...


class Kernels(NamedTuple):
    """The plain versions say what each one does."""

    rms_norm: RmsNorm
    gated: Callable[[Tensor, layers.Activation], Tensor]
    attention: Callable[[Cache], Attention]
    draw_rows: Callable[[Tensor, Scaling, Tensor, Tensor, Tensor], Tensor]
    state_steps: Callable[[States, int], StateSteps]


def torch_kernels() -> Kernels:
    return Kernels(layers.rms_norm, layers.gated, paged_attention.PagedAttention, drawing.draw_rows, states.StateSteps)


def triton_kernels() -> Kernels:
    """These never wait for the device, so a graph can capture them. Raises ImportError without Triton."""
    from rlhf.kernels.triton import drawing, layers, paged_attention, states

    return Kernels(layers.rms_norm, layers.gated, paged_attention.PagedAttention, drawing.draw_rows, states.StateSteps)
