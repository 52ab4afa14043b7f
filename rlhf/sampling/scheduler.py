"""The host's side of fast sampling: finished rows leave the batch, and waiting ones take their place."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from rlhf.sampling.decoder import Decoder
from rlhf.sampling.sampler import OnFinished, Request
from rlhf.sampling.stopping import Draft

Replay = Callable[[tuple[int, ...], Callable[[], None]], None]
"""Runs a step, given its shapes. It may repeat what it recorded for those shapes instead of calling it."""

STATIC_STEPS_PER_LOOK = 16
STATIC_WIDTH_STEP = 128


@dataclass
class Row:
    request: int
    sample: int
    draft: Draft


class Scheduler:
    def __init__(self, decoder: Decoder, requests: Sequence[Request], prefill_tokens: int, replay: Replay) -> None:
        self.decoder, self.requests, self.prefill_tokens, self.replay = decoder, requests, prefill_tokens, replay
        self.drafts = [[Draft(decoder.sampling.stop) for _ in request.keys] for request in requests]
        self.waiting = deque(
            Row(index, sample, draft) for index, group in enumerate(self.drafts) for sample, draft in enumerate(group)
        )
        self.live: list[Row] = []
        self.slot_of: dict[int, int] = {}

    def run(self, on_finished: OnFinished) -> None:
        while self.waiting or self.live:
            self._admit()
            self.decoder.set_rows([self._state(row) for row in self.live])
            while not any(row.draft.completion for row in self.live):
                self._advance()
            self._retire(on_finished)

    def _admit(self) -> None:
        shape = self.decoder.shape
        free_slots = sorted(set(range(shape.slots)) - set(self.slot_of.values()), reverse=True)
        prompts = {}
        while self.waiting and len(self.live) < shape.rows:
            request = self.waiting[0].request
            if request not in self.slot_of:
                if not free_slots:
                    break
                self.slot_of[request] = free_slots.pop()
                prompts[self.slot_of[request]] = self.requests[request].prompt
            self.live.append(self.waiting.popleft())
        self.decoder.prefill(prompts, self.prefill_tokens)

    def _state(self, row: Row) -> tuple[int, int, int, int, int]:
        request, written = self.requests[row.request], row.draft.ids
        cell = self.slot_of[row.request] * self.decoder.shape.group_size + row.sample
        return (written or request.prompt)[-1], len(request.prompt) - 1, len(written), cell, request.keys[row.sample]

    def _advance(self) -> None:
        """Takes one step, or with static shapes several, and only then looks at what was drawn."""
        shape, lengths = self.decoder.shape, [len(row.draft.ids) for row in self.live]
        steps, rows, slots, width = 1, len(self.live), max(self.slot_of.values()) + 1, max(lengths) + 1
        if self.decoder.static:  # Few distinct shapes, since each is recorded once.
            steps = min(STATIC_STEPS_PER_LOOK, shape.row_width - min(lengths))
            rows, slots = min(shape.rows, max(8, 1 << (rows - 1).bit_length())), shape.slots
            width = min(shape.row_width, -(-(max(lengths) + steps) // STATIC_WIDTH_STEP) * STATIC_WIDTH_STEP)
        drawn = []
        for _ in range(steps):
            self.replay((rows, slots, width), partial(self.decoder.step, rows, slots, width))
            drawn.append(self.decoder.drawn[:, : len(self.live)].clone())
        for row, draws in zip(self.live, torch.stack(drawn).permute(2, 0, 1).tolist(), strict=True):
            for token, logprob, entropy in draws:
                row.draft.add(int(token), logprob, entropy)

    def _retire(self, on_finished: OnFinished) -> None:
        """The last live rows fill the gaps, so that live rows are always the first ones."""
        finished = {index: row for index, row in enumerate(self.live) if row.draft.completion}
        remaining = len(self.live) - len(finished)
        movers = [index for index in range(remaining, len(self.live)) if index not in finished]
        moves = dict(zip(movers, finished, strict=False))
        if moves:
            self.decoder.move_rows(moves, max(len(self.live[source].draft.ids) for source in moves))
        for source, target in moves.items():
            self.live[target] = self.live[source]
        del self.live[remaining:]

        for request in sorted({row.request for row in finished.values()}):
            completions = [draft.completion for draft in self.drafts[request] if draft.completion]
            if len(completions) == len(self.drafts[request]):
                del self.slot_of[request]
                on_finished(request, completions)
