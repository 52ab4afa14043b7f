"""Keys and values while decoding, in three parts: the start that all prompts share, each prompt's rest, and each
completion's own. A part is stored once, and the queries that see it meet it in one matrix product."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.models.attention import Call
from rlhf.models.head import float_product

HIDDEN = -1e30  # Finite, so that an idle row which sees nothing yields no NaN.


@dataclass(frozen=True)
class CacheShape:
    prefix: int
    """Tokens that every prompt starts with."""
    slots: int
    """Prompts held at once."""
    prompt_width: int
    rows: int
    """Completions written at once."""
    row_width: int
    group_size: int


class Parts(NamedTuple):
    prefix: Tensor  # [kv_heads, prefix, dim]
    prompts: Tensor  # [slots, kv_heads, prompt_width, dim]
    rows: Tensor  # [rows, kv_heads, row_width, dim]


class Cache:
    def __init__(self, shape: CacheShape) -> None:
        self.shape = shape
        self._layers: dict[int, tuple[Parts, Parts]] = {}

    def layer(self, call: Call) -> tuple[Parts, Parts]:
        """Keys and values, allocated when the layer first shows its shape."""
        if call.layer not in self._layers:
            self._layers[call.layer] = (self._allocate(call.key), self._allocate(call.value))
        return self._layers[call.layer]

    def move_rows(self, sources: Tensor, targets: Tensor, width: int) -> None:
        for layer in self._layers.values():
            for parts in layer:
                parts.rows[targets, :, :width] = parts.rows[sources, :, :width]

    def _allocate(self, like: Tensor) -> Parts:
        heads, _, dim = like.shape
        shape = self.shape
        return Parts(
            like.new_zeros(heads, shape.prefix, dim),
            like.new_zeros(shape.slots, heads, shape.prompt_width, dim),
            like.new_zeros(shape.rows, heads, shape.row_width, dim),
        )


class DecodeAttention:
    """One new token for each of the first rows. Shapes depend on the arguments' shapes and on `width` alone."""

    def __init__(
        self, cache: Cache, *, start: Tensor, length: Tensor, cell: Tensor, row_of_cell: Tensor, width: int
    ) -> None:
        """`start` counts a row's cached prompt tokens and `length` its own. A cell is slot * group_size + sample."""
        self.cache, self.start, self.length, self.width = cache, start, length, width
        self.slot, self.sample = cell // cache.shape.group_size, cell % cache.shape.group_size
        self.row_of_cell = row_of_cell
        self.slots = len(row_of_cell) // cache.shape.group_size
        self.rows = torch.arange(len(cell), device=cell.device)
        self._biases: dict[int | None, Tensor] = {}

    def __call__(self, call: Call) -> Tensor:
        keys, values = self.cache.layer(call)
        keys.rows[self.rows, :, self.length] = call.key.transpose(0, 1)
        values.rows[self.rows, :, self.length] = call.value.transpose(0, 1)
        rows, shape = len(self.rows), self.cache.shape
        query = call.query.transpose(0, 1).reshape(rows, len(call.key), -1, call.query.shape[-1])

        # Everything from here on is [rows, kv_heads, queries per kv head, ...].
        scores = [float_product(query, keys.rows[:rows, :, : self.width].mT)]
        if shape.prompt_width:
            scores.append(self._from_slots(float_product(self._by_slot(query), keys.prompts[: self.slots].mT)))
        if shape.prefix:
            scores.append(self._from_heads(float_product(self._by_head(query), keys.prefix.mT)))
        joined, scale = torch.cat(scores, dim=-1), call.scale
        if call.softcap:
            joined, scale = joined.mul_(call.scale / call.softcap).tanh_(), call.softcap
        weights = torch.add(self._bias(call.window), joined, alpha=scale).softmax(-1).to(query.dtype)

        own, prompt, prefix = weights.split([self.width, shape.prompt_width, shape.prefix], dim=-1)
        output = own @ values.rows[:rows, :, : self.width]
        if shape.prompt_width:
            output += self._from_slots(self._by_slot(prompt) @ values.prompts[: self.slots])
        if shape.prefix:
            output += self._from_heads(self._by_head(prefix) @ values.prefix)
        return output.flatten(1, 2)

    def _by_slot(self, by_row: Tensor) -> Tensor:
        """[slots, kv_heads, group_size * queries, n]. An empty cell holds another row's copy, and is never read."""
        cells = by_row.index_select(0, self.row_of_cell)
        return cells.unflatten(0, (self.slots, -1)).transpose(1, 2).flatten(2, 3)

    def _from_slots(self, by_slot: Tensor) -> Tensor:
        return by_slot.unflatten(2, (self.cache.shape.group_size, -1))[self.slot, :, self.sample]

    def _by_head(self, by_row: Tensor) -> Tensor:
        return by_row.transpose(0, 1).flatten(1, 2)

    def _from_heads(self, by_head: Tensor) -> Tensor:
        return by_head.unflatten(1, (len(self.rows), -1)).transpose(0, 1)

    def _bias(self, window: int | None) -> Tensor:
        if window not in self._biases:
            shape, start = self.cache.shape, self.start[:, None]
            own = start + torch.arange(self.width, device=start.device)
            shared = torch.arange(shape.prefix + shape.prompt_width, device=start.device).roll(-shape.prefix)
            distance = start + self.length[:, None] - torch.cat([own, shared.expand(len(own), -1)], dim=1)
            hidden = torch.cat([distance[:, : self.width] < 0, shared >= start], dim=1)
            if window:
                hidden |= distance >= window
            self._biases[window] = (hidden * HIDDEN)[:, None, None]
        return self._biases[window]
