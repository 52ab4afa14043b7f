"""Convolutions and scans over a tree of segments, in which each segment goes on from its parent's last state."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlhf.kernels.transfer import to_device
from rlhf.kernels.types import Convolution, Recurrence, Scan

CHUNK_SIZES = (8, 16, 32, 64)
FORGOTTEN = -30.0
"""A log decay below this counts as zero. Left in, it would make denormal numbers, on which a CPU is very slow."""


class Branch(NamedTuple):
    """A segment of a flat row. Its parent comes before it."""

    length: int
    parent: int | None


class _Level(NamedTuple):
    """The chunks that have equally many before them. They are computed together."""

    parents: Tensor
    """For each chunk, its parent among the chunks of the level above. At the top, the number of its root."""
    last_chunks: Tensor
    """Those that end a segment."""


class _Chunks(NamedTuple):
    """Each segment is padded to whole chunks, and the chunks are put in the order of their levels."""

    cells: Tensor
    """The token in each place of each chunk. Padding is number `tokens`."""
    cell_of_token: Tensor
    levels: list[_Level]
    ending_of_segment: Tensor


class TreeGeneration(NamedTuple):
    """The segments that have equally many ancestors, as separate sequences."""

    tokens: int
    bounds: Tensor
    """Where each starts among the generation's tokens, and where the last ends."""
    host_bounds: Tensor
    parents: Tensor | None
    """Each one's parent among the segments of the generation before."""


class TreeGenerations(NamedTuple):
    each: list[TreeGeneration]
    order: Tensor
    """The row's tokens, one generation after another."""
    place_of_token: Tensor


class Tree:
    """The indexes that `recur` needs. They are worked out once for all layers."""

    def __init__(self, segments: Sequence[Branch], device: torch.device) -> None:
        self._segments = segments
        self._device = device
        self._ends = list(accumulate(segment.length for segment in segments))
        self._root_numbers: dict[int, int] = {}
        for index, segment in enumerate(segments):
            if segment.parent is None:
                self._root_numbers[index] = len(self._root_numbers)
        self.roots = len(self._root_numbers)
        self.tokens = self._ends[-1]
        self.last_tokens = to_device([end - 1 for end in self._ends], device)
        self.token_before = self._tokens_before()
        """Before the first token of root r stands number `tokens + r`."""
        mean_length = self.tokens / len(segments)
        self.chunk_size = next((size for size in CHUNK_SIZES if size >= mean_length), CHUNK_SIZES[-1])

    def _tokens_before(self) -> Tensor:
        before = np.arange(-1, self.tokens - 1)
        for index, (length, parent) in enumerate(self._segments):
            first = self._ends[index] - length
            before[first] = self.tokens + self._root_numbers[index] if parent is None else self._ends[parent] - 1
        return to_device(before, self._device)

    def _by_depth(self, piece_tokens: int) -> tuple[list[list[range]], list[list[int]], list[tuple[int, int]]]:
        """Cuts the segments into pieces, and puts those that have equally many before them in one level.

        Returns each level's pieces, their parents' numbers, and the level and number of each segment's last piece.
        """
        spans: list[list[range]] = []
        parents: list[list[int]] = []
        places: list[tuple[int, int]] = []
        for index, (length, parent) in enumerate(self._segments):
            level, number = (-1, self._root_numbers[index]) if parent is None else places[parent]
            end = self._ends[index]
            for start in range(end - length, end, piece_tokens):
                level += 1
                if level == len(spans):
                    spans.append([])
                    parents.append([])
                spans[level].append(range(start, min(start + piece_tokens, end)))
                parents[level].append(number)
                number = len(spans[level]) - 1
            places.append((level, number))
        return spans, parents, places

    @cached_property
    def generations(self) -> TreeGenerations:
        """For a scan that knows only separate sequences, each with a first state."""
        spans, parents, _ = self._by_depth(piece_tokens=self.tokens)
        each: list[TreeGeneration] = []
        for own_spans, own_parents in zip(spans, parents, strict=True):
            bounds = [0, *accumulate(map(len, own_spans))]
            sources = to_device(own_parents, self._device) if each else None
            each.append(TreeGeneration(bounds[-1], to_device(bounds, self._device), torch.tensor(bounds), sources))
        order = np.concatenate([span for own_spans in spans for span in own_spans])
        return TreeGenerations(each, to_device(order, self._device), to_device(order.argsort(), self._device))

    @cached_property
    def chunks(self) -> _Chunks:
        """For the plain scan."""
        spans, parents, places = self._by_depth(self.chunk_size)
        chunks = [span for level_spans in spans for span in level_spans]
        cells = np.full((len(chunks), self.chunk_size), self.tokens)
        for row, span in zip(cells, chunks, strict=True):
            row[: len(span)] = span
        cell_of_token = cells.ravel().argsort()[: self.tokens]

        last_chunks: list[list[int]] = [[] for _ in spans]
        for level, number in sorted(places):
            last_chunks[level].append(number)
        levels = [
            _Level(to_device(own_parents, self._device), to_device(own_last, self._device, torch.long))
            for own_parents, own_last in zip(parents, last_chunks, strict=True)
        ]
        ending_order = sorted(range(len(places)), key=places.__getitem__)
        return _Chunks(
            cells=to_device(cells.ravel(), self._device),
            cell_of_token=to_device(cell_of_token, self._device),
            levels=levels,
            ending_of_segment=to_device(np.argsort(ending_order), self._device),
        )


FastScan = Callable[[Tree, Scan, torch.dtype], Tensor]
"""The outputs of a scan whose roots start from nothing. It multiplies in the given 16 bits, on a GPU."""


def recur_from_nothing(tree: Tree, call: Recurrence, fast_scan: FastScan | None = None) -> Tensor:
    """For the trainer. Its many intermediate values are cheap, so the backward pass computes them again."""
    kind, dtype = type(call), fast_scan_dtype(call)

    def outputs(*tensors: Tensor) -> Tensor:
        return outputs_from_nothing(tree, kind(*tensors), fast_scan, dtype)

    if torch.is_grad_enabled():
        return checkpoint(outputs, *call, use_reentrant=False, preserve_rng_state=False)
    return outputs(*call)


def fast_scan_dtype(call: Recurrence) -> torch.dtype | None:
    """None where no fast scan applies. The proofs run the same model on the CPU, and in float32."""
    is_16_bit_on_gpu = call[0].is_cuda and torch.is_autocast_enabled("cuda")
    return torch.get_autocast_dtype("cuda") if isinstance(call, Scan) and is_16_bit_on_gpu else None


def outputs_from_nothing(tree: Tree, call: Recurrence, fast_scan: FastScan | None, dtype: torch.dtype | None) -> Tensor:
    if fast_scan and dtype and isinstance(call, Scan):
        return fast_scan(tree, call, dtype)
    blank = torch.zeros(call.state_shape, device=call[0].device)
    return recur(tree, call, blank.expand(tree.roots, *blank.shape), wants_states=False)[0]


def recur(
    tree: Tree, call: Recurrence, first_states: Tensor, wants_states: bool = True
) -> tuple[Tensor, Tensor | None]:
    """From each root's state: the tokens' outputs, and each segment's last state. All in float32."""
    with torch.autocast(first_states.device.type, enabled=False):
        if isinstance(call, Convolution):
            return _convolve(tree, call, first_states, wants_states)
        return _scan(tree, call, first_states, wants_states)


def _convolve(tree: Tree, call: Convolution, first_states: Tensor, wants_states: bool) -> tuple[Tensor, Tensor | None]:
    # The inputs that the states hold stand after the tokens: every root's newest, then every root's second newest.
    inputs = torch.cat([call.inputs.float(), first_states.transpose(0, 1).flatten(0, 1)])
    older = torch.arange(tree.tokens, len(inputs), device=inputs.device) + tree.roots
    before = torch.cat([tree.token_before, older])

    newest_weight, *older_weights = call.weight.float().flip(1).T.contiguous()
    outputs = inputs[: tree.tokens] * newest_weight
    sources = torch.arange(tree.tokens, device=inputs.device)
    last_inputs = []
    for weight in older_weights:
        last_inputs.append(sources[tree.last_tokens])
        sources = before[sources]
        outputs.addcmul_(inputs.index_select(0, sources), weight)
    return outputs, inputs[torch.stack(last_inputs, dim=1)] if wants_states else None


def _scan(tree: Tree, call: Scan, first_states: Tensor, wants_states: bool) -> tuple[Tensor, Tensor | None]:
    """Within a chunk, a scan is attention with decay. Only from chunk to chunk does a state have to be passed on."""
    heads = call.value.shape[1]
    query, key, value = (_in_chunks(tree, tensor) for tensor in (call.query, call.key, call.value))
    log_decay = _in_chunks(tree, call.log_decay[..., None]).cumsum(-2)

    def by_head(tensor: Tensor) -> Tensor:
        return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], dim=1)

    is_later = torch.ones(tree.chunk_size, tree.chunk_size, dtype=torch.bool, device=key.device).triu(1)
    between = _decay((log_decay - log_decay.mT).masked_fill(is_later, -math.inf))
    scores = by_head(query @ key.mT) * between
    since_start, until_end = _decay(log_decay), _decay(log_decay[..., -1:, :] - log_decay)
    parts = [by_head(query), by_head(key), value, scores, since_start, until_end]
    if call.beta is not None:
        parts.append(_delta_rule(by_head(key @ key.mT) * between, _in_chunks(tree, call.beta[..., None])))

    sizes = [len(level.parents) for level in tree.chunks.levels]
    states, outputs, last_states = first_states, [], []
    for level, *own in zip(tree.chunks.levels, *(part.split(sizes) for part in parts), strict=True):
        query, key, written, scores, since_start, until_end, *delta_rule = own
        states = states.index_select(0, level.parents)
        if delta_rule:
            written = delta_rule[0] @ (written - (key @ states) * since_start)
        outputs.append(torch.addcmul(scores @ written, query @ states, since_start))
        if wants_states or level is not tree.chunks.levels[-1]:
            states = torch.addcmul(key.mT @ (written * until_end), states, since_start[..., -1:, :])
        if wants_states:
            last_states.append(states.index_select(0, level.last_chunks))

    by_token = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, tree.chunks.cell_of_token)
    return by_token, torch.cat(last_states).index_select(0, tree.chunks.ending_of_segment) if wants_states else None


def _delta_rule(similarity: Tensor, beta: Tensor) -> Tensor:
    """The matrix that takes from each value what the chunk's earlier tokens have already written under its key."""
    return torch.linalg.solve_triangular(
        beta * similarity, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
    )


def _in_chunks(tree: Tree, tensor: Tensor) -> Tensor:
    """[T, heads, dim] as [chunks, heads, chunk_size, dim]. A padding of zeros leaves a state as it is."""
    padded = torch.cat([tensor.float(), torch.zeros_like(tensor[:1], dtype=torch.float32)])
    return padded.index_select(0, tree.chunks.cells).unflatten(0, (-1, tree.chunk_size)).transpose(1, 2).contiguous()


def _decay(log_decay: Tensor) -> Tensor:
    return log_decay.masked_fill(log_decay < FORGOTTEN, -math.inf).exp()


def fla_scan(tree: Tree, call: Scan, dtype: torch.dtype) -> Tensor:
    """With flash-linear-attention's chunked kernels, which are an optional extra.

    They take separate sequences, each with a first state. So a tree takes one call for each generation of its segments,
    and a segment's gradient flows back through the state that it started from.
    """
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    generations = tree.generations
    sizes = [generation.tokens for generation in generations.each]

    def by_generation(tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.index_select(0, generations.order)[None].split(sizes, dim=1)

    query, key, value = (tensor.to(dtype) for tensor in (call.query, call.key, call.value))
    if call.beta is None:  # Mamba 2's scan. Its kernel wants a query and a key for every head.
        query, key = (vectors.repeat_interleave(value.shape[1] // key.shape[1], dim=1) for vectors in (query, key))
        kernel, inputs = chunk_simple_gla, [query, key, value, call.log_decay.float()]
    else:
        kernel, inputs = chunk_gated_delta_rule, [query, key, value, call.log_decay.float(), call.beta.float()]

    outputs = []
    last_states = torch.empty(0)
    for generation, *own_inputs in zip(generations.each, *map(by_generation, inputs), strict=True):
        output, last_states = kernel(
            *own_inputs,
            scale=1.0,
            initial_state=None if generation.parents is None else last_states.index_select(0, generation.parents),
            output_final_state=generation is not generations.each[-1],
            cu_seqlens=generation.bounds,
            cu_seqlens_cpu=generation.host_bounds,
        )
        outputs.append(output[0])
    return torch.cat(outputs).index_select(0, generations.place_of_token)
