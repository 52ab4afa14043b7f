"""The states of a hybrid model's recurrent layers, and one decoding step over them in plain torch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.kernels.transfer import to_device
from rlhf.kernels.types import Convolution, Recurrence, Scan

SCRATCH_SLOT = 0
"""The rows that only fill up a batch write here."""
BLANK_SLOT = 1
"""The state before a first token. It is never written."""
FIRST_ROW_SLOT = 2
CPU_BLOCK_BYTES = 2**22
"""A step goes over a state three times, so a CPU takes as many rows at a time as stay in its cache."""


class StateCache:
    """For each of a model's convolutions and scans, in the order of their calls: [slots, *state_shape] in float32."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], device: torch.device) -> None:
        self.device = device
        self.tensors = [torch.zeros(FIRST_ROW_SLOT, *shape, device=device) for shape in shapes]
        self.slot_bytes = sum(tensor[0].nbytes for tensor in self.tensors)

    def resize(self, slots: int, kept: int) -> None:
        """Keeps the first slots. The others hold anything, and on a CPU take no memory until they are written."""
        for index, old in enumerate(self.tensors):
            self.tensors[index] = old.new_empty(slots, *old.shape[1:])
            self.tensors[index][:kept] = old[:kept]

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """From each pair's first slot to its second."""
        if not pairs:
            return
        sources, targets = to_device(pairs, self.device).T
        for tensor in self.tensors:
            tensor.index_copy_(0, targets, tensor.index_select(0, sources))


class StateSteps:
    """It steps all slots from the lowest row's to the highest's in place, which is cheaper than gathering them."""

    def __init__(self, states: StateCache, max_rows: int) -> None:
        self.states = states

    def load(self, slots: list[int]) -> None:
        """Each row's slot in the steps that follow."""
        self._slots = slice(min(slots), max(slots) + 1)
        self._places = to_device(slots, self.states.device) - self._slots.start

    def __call__(self, number: int, call: Recurrence) -> Tensor:
        """The output of the model's call with this number. It advances the rows' states."""
        with torch.autocast(self.states.device.type, enabled=False):
            if isinstance(call, Convolution):
                return self._convolve(number, call)
            return self._scan(number, call)

    def _convolve(self, number: int, call: Convolution) -> Tensor:
        states = self.states.tensors[number][self._slots]
        window = torch.cat([call.inputs.float()[:, None], states.index_select(0, self._places)], dim=1)
        states.index_copy_(0, self._places, window[:, :-1])
        return (window * call.weight.float().flip(1).T.contiguous()).sum(1)

    def _scan(self, number: int, call: Scan) -> Tensor:
        def by_slot(tensor: Tensor) -> Tensor:
            """As [slots * heads, 1, dim]. The slots of no row get zeros, which leave a state as it is."""
            tensor = tensor.float().repeat_interleave(heads // tensor.shape[1], dim=1)
            spread = tensor.new_zeros(slots, *tensor.shape[1:]).index_copy_(0, self._places, tensor)
            return spread.view(slots * heads, 1, -1)

        states = self.states.tensors[number][self._slots]
        slots, heads = states.shape[:2]
        states = states.flatten(0, 1)
        query, key, value = by_slot(call.query), by_slot(call.key), by_slot(call.value)
        decay = by_slot(call.log_decay).exp()
        beta = None if call.beta is None else by_slot(call.beta)
        query_and_key = torch.cat([query, key], dim=1)

        outputs = torch.empty_like(value)
        block_size = math.ceil(CPU_BLOCK_BYTES / states[0].nbytes) if states.is_cpu else len(states)
        for start in range(0, len(states), block_size):
            block = slice(start, start + block_size)
            state = states[block].mul_(decay[block])
            read, predicted = (query_and_key[block] @ state).split(1, dim=1)
            written = value[block] if beta is None else beta[block] * (value[block] - predicted)
            state.addcmul_(key[block].mT, written)
            overlap = (query[block] * key[block]).sum(-1, keepdim=True)
            outputs[block] = read + overlap * written
        return outputs.view(slots, heads, -1).index_select(0, self._places)
