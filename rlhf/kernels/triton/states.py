"""One decoding step of a convolution or a scan, in one launch that reads and writes each state once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels.states import StateCache, StateSteps
from rlhf.kernels.transfer import to_device
from rlhf.kernels.triton.kv_cache import tensor_at
from rlhf.kernels.types import Convolution, Recurrence, Scan

CHANNEL_BLOCK = 512
STATE_TILE = 4096
"""The values of a scan's state that one program holds in its registers."""


class TritonStateSteps(StateSteps):
    """Kernels look up the states' addresses and the rows' slots on the device, so both can change under a graph."""

    def __init__(self, states: StateCache, max_rows: int) -> None:
        super().__init__(states, max_rows)
        self._addresses = torch.zeros(len(states.tensors), dtype=torch.long, device=states.device)
        self._row_slots = torch.zeros(max_rows, dtype=torch.long, device=states.device)

    def load(self, slots: list[int]) -> None:
        device = self.states.device
        self._addresses.copy_(to_device([tensor.data_ptr() for tensor in self.states.tensors], device))
        self._row_slots[: len(slots)] = to_device(slots, device)

    def __call__(self, number: int, call: Recurrence) -> Tensor:
        if isinstance(call, Convolution):
            return self._convolve(number, call)
        return self._scan(number, call)

    def _convolve(self, number: int, call: Convolution) -> Tensor:
        rows, channels = call.inputs.shape
        output = call.inputs.new_empty(rows, channels)
        tensors = (call.inputs.contiguous(), call.weight.contiguous(), output)
        grid = (rows, triton.cdiv(channels, CHANNEL_BLOCK))
        width = call.weight.shape[1]
        sizes = (channels, width, CHANNEL_BLOCK, triton.next_power_of_2(width))
        _convolve[grid](self._addresses, number, self._row_slots, *tensors, *sizes)
        return output

    def _scan(self, number: int, call: Scan) -> Tensor:
        heads, key_dim, value_dim = call.state_shape
        output = call.value.new_empty(call.value.shape)
        key_block = triton.next_power_of_2(key_dim)
        value_block = min(triton.next_power_of_2(value_dim), max(STATE_TILE // key_block, 1))
        _scan[(len(output) * heads, triton.cdiv(value_dim, value_block))](
            self._addresses,
            number,
            self._row_slots,
            *(None if tensor is None else tensor.contiguous() for tensor in call),
            output,
            HEADS=heads,
            GROUP=heads // call.key.shape[1],
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            KEY_BLOCK=key_block,
            VALUE_BLOCK=value_block,
            maxnreg=255,  # Left to itself, the assembler spills to stay at 64.
        )
        return output


@triton.jit
def _state_of(addresses, number, slots, row, SIZE: tl.constexpr):
    return tensor_at(addresses + number, tl.float32) + tl.load(slots + row) * SIZE


@triton.jit(do_not_specialize=["number"])
def _convolve(
    addresses,
    number,
    slots,
    inputs,
    weight,
    output,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = channels < CHANNELS
    state = _state_of(addresses, number, slots, row, (WIDTH - 1) * CHANNELS) + channels
    # A channel's weights lie together, so one load takes them all.
    taps = tl.arange(0, WIDTH_BLOCK)[None, :]
    weights = tl.load(weight + channels[:, None] * WIDTH + taps, real[:, None] & (taps < WIDTH)).to(tl.float32)
    ages = WIDTH - 1 - taps

    newer = tl.load(inputs + row * CHANNELS + channels, real).to(tl.float32)
    total = newer * tl.sum(tl.where(ages == 0, weights, 0.0), 1)
    for age in tl.static_range(1, WIDTH):
        older = tl.load(state + (age - 1) * CHANNELS, real)
        total += older * tl.sum(tl.where(ages == age, weights, 0.0), 1)
        tl.debug_barrier()  # Another thread may be the one to overwrite what this one reads.
        tl.store(state + (age - 1) * CHANNELS, newer, real)
        newer = older
    tl.store(output + row * CHANNELS + channels, total, real)


@triton.jit(do_not_specialize=["number"])
def _scan(
    addresses,
    number,
    slots,
    query,
    key,
    value,
    log_decay,
    beta,
    output,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
):
    head = tl.program_id(0)  # Counted through all the rows.
    key_columns = tl.arange(0, KEY_BLOCK)
    value_columns = tl.program_id(1) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    real_key, real_value = key_columns < KEY_DIM, value_columns < VALUE_DIM
    real = real_key[:, None] & real_value[None, :]
    key_cells = head // GROUP * KEY_DIM + key_columns
    value_cells = head * VALUE_DIM + value_columns
    cells = _state_of(addresses, number, slots, head // HEADS, HEADS * KEY_DIM * VALUE_DIM)
    cells += (head % HEADS * KEY_DIM + key_columns[:, None]) * VALUE_DIM + value_columns[None, :]

    own_query = tl.load(query + key_cells, real_key, other=0).to(tl.float32)[:, None]
    own_key = tl.load(key + key_cells, real_key, other=0).to(tl.float32)[:, None]
    written = tl.load(value + value_cells, real_value, other=0).to(tl.float32)
    state = tl.load(cells, real, other=0) * tl.exp(tl.load(log_decay + head).to(tl.float32))
    if beta is not None:
        written = tl.load(beta + head).to(tl.float32) * (written - tl.sum(state * own_key, 0))
    state += own_key * written[None, :]
    tl.store(cells, state, real)
    tl.store(output + value_cells, tl.sum(state * own_query, 0), real_value)
