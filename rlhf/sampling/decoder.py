"""The device's side of fast sampling: fixed buffers, and one step that advances the first rows by a token."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.models.attention import Call
from rlhf.models.head import Head
from rlhf.models.layout import Layout
from rlhf.models.packing import Example, plan_micro_batches
from rlhf.models.policy import Policy
from rlhf.sampling.cache import Cache, CacheShape, DecodeAttention
from rlhf.sampling.drawing import draw
from rlhf.sampling.sampler import Sampling


class Decoder:
    """A prompt's last token is not cached with it but fed as each row's first, so every step is alike."""

    def __init__(self, policy: Policy, shape: CacheShape, sampling: Sampling, static: bool) -> None:
        self.policy, self.shape, self.sampling, self.static = policy, shape, sampling, static
        self.head = Head(policy.model, policy.compute_dtype, sampling.temperature or 1.0)
        self.cache = Cache(shape)
        self._prefix_cached = False
        self._state = torch.zeros(5, shape.rows, dtype=torch.long, device=policy.device)
        self._row_of_cell = torch.zeros(shape.slots * shape.group_size, dtype=torch.long, device=policy.device)
        self.drawn = torch.zeros(3, shape.rows, device=policy.device)

    def step(self, rows: int, slots: int, width: int) -> None:
        """Leaves its result in `drawn`. It reads nothing from the host, so it can be captured."""
        token, start, length, cell, key = self._state[:, :rows]
        row_of_cell = self._row_of_cell[: slots * self.shape.group_size]
        attend = DecodeAttention(
            self.cache, start=start, length=length, cell=cell, row_of_cell=row_of_cell, width=width
        )
        hidden = self.policy.run_flat(token, start + length, attend)
        drawn = draw(self.head.logits(hidden), key, length, self.sampling, self.static)
        self.drawn[:, :rows] = drawn
        token.copy_(drawn[0])
        length.add_(1).clamp_(max=self.shape.row_width - 1)  # A finished row may run on until the host looks.

    def set_rows(self, states: Sequence[tuple[int, int, int, int, int]]) -> None:
        """For each live row: (token to feed, cached prompt tokens, own tokens cached, cell, random key)."""
        table = torch.zeros_like(self._state, device="cpu")
        table[:, : len(states)] = torch.tensor(states).T
        row_of_cell = torch.zeros_like(self._row_of_cell, device="cpu")
        row_of_cell[table[3, : len(states)]] = torch.arange(len(states))
        self._state.copy_(table)
        self._row_of_cell.copy_(row_of_cell)

    def move_rows(self, moves: dict[int, int], width: int) -> None:
        sources, targets = torch.tensor(list(moves.items()), device=self.policy.device).T
        self.cache.move_rows(sources, targets, width)

    def prefill(self, prompts: dict[int, list[int]], budget: int) -> None:
        """Caches prompts by slot."""
        prefix = self.shape.prefix
        slots = list(prompts)
        examples = [Example(ids[:-1], [], range(prefix, len(ids) - 1)) for ids in prompts.values()]
        for batch in plan_micro_batches(examples, budget + prefix)[0]:
            self._prefill([slots[index] for index in batch.indices], [examples[index] for index in batch.indices])

    def _prefill(self, slots: list[int], examples: list[Example]) -> None:
        layout, prefix, kernel = Layout(examples, self.policy.device), self.shape.prefix, self.policy.kernel
        known = prefix if self._prefix_cached else 0
        if len(layout.ids) == known or kernel is None:
            return
        counts = torch.tensor([len(example.read) for example in examples])
        slot = torch.tensor(slots).repeat_interleave(counts).to(self.policy.device)
        offset = layout.positions[layout.read] - prefix

        def attend(call: Call) -> Tensor:
            keys, values = self.cache.layer(call)
            if known:  # The layout starts with the prefix, which this time is not fed.
                key, value = torch.cat([keys.prefix, call.key], dim=1), torch.cat([values.prefix, call.value], dim=1)
                call = call._replace(query=F.pad(call.query, (0, 0, known, 0)), key=key, value=value)
            for parts, fresh in ((keys, call.key), (values, call.value)):
                parts.prefix.copy_(fresh[:, :prefix])
                parts.prompts[slot, :, offset] = fresh[:, layout.read].transpose(0, 1)
            return kernel(layout, call)[known:]

        self.policy.run_flat(layout.ids[known:], layout.positions[known:], attend)
        self._prefix_cached = True
