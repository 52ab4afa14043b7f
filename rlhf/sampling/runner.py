"""The device's side of the engine: prefills, and bursts of decoding steps that read nothing from the host."""

import logging
from functools import partial

import torch

from rlhf.kernels.cache import Cache
from rlhf.kernels.decoding import Kernels
from rlhf.kernels.transfer import Download, to_device
from rlhf.kernels.types import AttentionShape, Drawing
from rlhf.models.head import Head
from rlhf.models.policy import Policy
from rlhf.models.proofs import find_problem
from rlhf.sampling.graphs import BATCH_SIZES, Capture, Step, batch_size_for
from rlhf.sampling.plans import decode_plan, prefill_passes, prefill_plan
from rlhf.sampling.scheduler import Admission
from rlhf.sampling.sequence import Sequence

logger = logging.getLogger(__name__)


class Runner:
    def __init__(
        self, policy: Policy, kernels: Kernels, max_rows: int, prefill_tokens: int, capture: Capture | None
    ) -> None:
        self.policy, self.kernels, self.prefill_tokens, self.capture = policy, kernels, prefill_tokens, capture
        self.device = policy.device
        shapes = {call.layer: AttentionShape.of(call) for call in policy.attention_calls}
        self.cache = Cache(shapes, policy.compute_dtype, self.device)
        self.attention = kernels.attention(self.cache)
        self.graphs: dict[int, Step] = {}
        self.uncaptured: list[int] = []
        """The batch sizes at which the model waits for the device, as some mixtures of experts do."""

        # A step's inputs and outputs stay at these addresses.
        rows = batch_size_for(max_rows)
        self._state = torch.zeros(4, rows, dtype=torch.long, device=self.device)  # Token, position, count drawn, key.
        self._settings = torch.zeros(rows, len(Drawing._fields), device=self.device)
        self._drawn = torch.zeros(3, rows, device=self.device)

    def prefill(self, admission: Admission) -> None:
        for prefills in prefill_passes(admission.prefills, self.prefill_tokens):
            self.attention.load(prefill_plan(prefills, self.attention.span_rows))
            tokens = to_device([token for prefill in prefills for token in prefill.tokens], self.device)
            ranges = [torch.arange(start, start + len(own)) for own, start, _ in prefills]
            positions = to_device(torch.cat(ranges), self.device)
            self.policy.run_flat(tokens, positions, self.attention.at(positions))
        if admission.copies:
            self.cache.copy_pages(*to_device(admission.copies, self.device).T)

    def decode(self, batch: list[Sequence], steps: int) -> Download:
        """Queues a burst. Its result is [rows, 3, steps]: the tokens, their log-probabilities and the entropies."""
        rows = batch_size_for(len(batch)) if self.capture else len(batch)
        self._load(batch, rows)
        step = self.graphs.get(rows) or partial(self.step, rows)
        drawn = []
        for _ in range(steps):
            step()
            drawn.append(self._drawn[:, : len(batch)].clone())
        for row, sequence in enumerate(batch):
            sequence.row = row
            sequence.unread += steps
        return Download(torch.stack(drawn).permute(2, 1, 0).contiguous())

    def step(self, rows: int) -> None:
        token, position, count, key = self._state[:, :rows]
        hidden = self.policy.run_flat(token, position, self.attention.at(position))
        head = Head(self.policy.model, self.policy.compute_dtype)
        drawn = self.kernels.draw_rows(head.products(hidden), head.scaling, key, count, self._settings[:rows])
        self._drawn[:, :rows] = drawn
        token.copy_(drawn[0])
        self._state[1:3, :rows] += 1

    def capture_up_to(self, rows: int) -> None:
        """Captures every batch size that a rollout of this many rows can pass through, unless that was done."""
        sizes = [size for size in BATCH_SIZES if size <= batch_size_for(rows) and size not in self.graphs]
        if not self.capture or not sizes:
            return
        state, problem = self._state.clone(), None
        for size in reversed(sizes):  # The smaller ones then fit in the memory of the largest.
            self._load([], size)
            self.graphs[size] = partial(self.step, size)
            if failure := find_problem(partial(self._capture, self.capture, size)):
                self.uncaptured.append(size)
                problem = failure
        self._state.copy_(state)
        if problem:
            logger.warning("Sampling %s rows without CUDA graphs, which is slower: %s.", self.uncaptured, problem)

    def _capture(self, capture: Capture, size: int) -> None:
        self.graphs[size] = capture(self.graphs[size])

    def _load(self, batch: list[Sequence], rows: int) -> None:
        pages, positions = [one.pages for one in batch], [one.position for one in batch]
        self.attention.load(
            decode_plan(pages, positions, rows, self.attention.span_rows, self.attention.parallel_spans)
        )
        filler = rows - len(batch)
        columns = [(one.newest_token, one.position, one.drawn, one.request.key, one.unread, one.row) for one in batch]
        table = to_device(columns + [(0,) * 6] * filler, self.device).T
        # After a burst that the host has not read, only the device knows the token to feed.
        tokens = self._state[0][table[5]].where(table[4] > 0, table[0])
        self._state[0, :rows], self._state[1:, :rows] = tokens, table[1:4]
        settings = [one.request.sampling.drawing for one in batch] + [Drawing()] * filler
        self._settings[:rows] = to_device(settings, self.device, torch.float32)
