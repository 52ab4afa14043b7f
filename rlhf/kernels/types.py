"""What the kernels are given."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor


class AttentionCall(NamedTuple):
    """What one attention layer asks for, on a flat row of T tokens."""

    layer: int
    query: Tensor  # [heads, T, head_dim]
    key: Tensor  # [kv_heads, T, head_dim]
    value: Tensor  # [kv_heads, T, value_dim]
    scale: float
    window: int | None
    """How many tokens a query sees, itself included. None is all."""
    softcap: float | None
    """Scores become `softcap * tanh(score / softcap)`."""


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int

    @classmethod
    def of(cls, call: AttentionCall) -> "AttentionShape":
        return cls(len(call.query), len(call.key), call.key.shape[-1], call.value.shape[-1])

    @property
    def queries_per_key(self) -> int:
        return self.heads // self.kv_heads


class Norm(NamedTuple):
    """An RMS norm over the last dimension."""

    weight: Tensor
    eps: float


class Rotary(NamedTuple):
    """What is still to be done to a call's queries and keys: a norm of each head, and then the rotation."""

    angles: tuple[Tensor, Tensor] | None = None
    """Cosines and sines, [T, rotated values]. A head's further values stay as they are."""
    norms: tuple[Norm, Norm] | None = None
    """The queries' and the keys'."""


class Attend(Protocol):
    """Attention over a cache, for one pass. It stores the call's keys and values, and returns [T, heads, value_dim]."""

    def __call__(self, call: AttentionCall, rotary: Rotary | None = None) -> Tensor: ...


class Convolution(NamedTuple):
    """Each channel of a token, mixed with the same channel of the few tokens before it."""

    inputs: Tensor  # [T, channels]
    weight: Tensor  # [channels, width], the oldest token's first

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The state is the latest inputs, the newest first."""
        channels, width = self.weight.shape
        return width - 1, channels


class Scan(NamedTuple):
    """Linear attention. At each token a head's state decays, gains `key x value`, and is read with the query."""

    query: Tensor  # [T, key_heads, key_dim]
    key: Tensor  # [T, key_heads, key_dim]
    value: Tensor  # [T, heads, value_dim]
    log_decay: Tensor  # [T, heads]
    beta: Tensor | None  # [T, heads]
    """The delta rule: in place of the value, this share of what the state does not yet give for the key."""

    @property
    def state_shape(self) -> tuple[int, ...]:
        _, heads, value_dim = self.value.shape
        return heads, self.key.shape[-1], value_dim


Recurrence = Convolution | Scan
"""What a hybrid model's layer asks for in place of attention, on a flat row of T tokens."""
Recur = Callable[[Recurrence], Tensor]
"""Answers it for one pass, in the shape of the inputs or of the values."""
