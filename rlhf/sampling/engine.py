"""Our own sampler. It takes requests at any time, and keeps their keys and values in pages that they share."""

from collections import deque

import torch

from rlhf.kernels.cache import PAGE, pages_for
from rlhf.kernels.decoding import Kernels
from rlhf.kernels.transfer import Download
from rlhf.runtime.allocator import release_cached_memory
from rlhf.sampling.graphs import BATCH_SIZES, Capture
from rlhf.sampling.runner import Runner
from rlhf.sampling.sampler import Finished, Request
from rlhf.sampling.scheduler import Scheduler
from rlhf.sampling.sequence import Sequence
from rlhf.sampling.weights import SamplerWeights

# Past these, more rows make a token no cheaper and only take memory for logits.
CPU_MAX_ROWS = 128
GPU_MAX_ROWS = BATCH_SIZES[-1]
CPU_CACHE_BYTES = 2**30
GPU_CACHE_SHARE = 0.7
"""Of the memory that is free when a rollout starts."""
GPU_BURST = 8


class Engine:
    name = "engine"

    def __init__(
        self,
        weights: SamplerWeights,
        kernels: Kernels,
        *,
        prefill_tokens: int,
        cache_tokens: int | None = None,
        burst: int = 1,
        capture: Capture | None = None,
    ) -> None:
        """With a `burst` of several steps, the host reads each one's tokens while the device works on the next."""
        self.weights, self.cache_tokens = weights, cache_tokens
        self.device = weights.policy.device
        max_rows = GPU_MAX_ROWS if self.device.type == "cuda" or capture else CPU_MAX_ROWS
        self.scheduler = Scheduler(max_rows, burst)
        self.runner = Runner(weights.policy, kernels, max_rows, prefill_tokens, capture)
        self._unread: deque[tuple[list[Sequence], Download]] = deque()
        self._has_new_requests = False
        self._rollouts = 0

    def load_weights(self) -> None:
        if self.scheduler.waiting or self.scheduler.running:
            raise RuntimeError("The weights cannot change while requests are open.")
        self._forget()
        self.weights.load()

    def submit(self, request: Request) -> None:
        self.scheduler.waiting.append(Sequence(request))
        self._has_new_requests = True

    @torch.inference_mode()
    def step(self) -> Finished:
        scheduler, finished = self.scheduler, []
        if self._has_new_requests:
            self._make_room()
        while not scheduler.extend():
            if self._unread:  # That may free pages, and a sequence cannot be computed again without its tokens.
                finished += self._read()
            else:
                scheduler.preempt()
        self.runner.prefill(scheduler.admit())

        batch, steps = scheduler.next_burst()
        if batch:
            self._unread.append((batch, self.runner.decode(batch, steps)))
        left_running = 1 if batch and scheduler.burst > 1 else 0
        while len(self._unread) > left_running:
            finished += self._read()
        return finished

    def release(self) -> None:
        self._forget()
        self.weights.release()
        self._rollouts += 1
        # The optimiser's state, which comes after the first rollouts, would break up the allocator's large blocks.
        if not torch.cuda.is_initialized() or self._rollouts <= 3:
            release_cached_memory(self.device)

    def _read(self) -> Finished:
        batch, download = self._unread.popleft()
        finished = []
        for sequence, (tokens, logprobs, entropies) in zip(batch, download.wait().tolist(), strict=True):
            if sequence.draft.completion:  # It had ended in the burst before, unknown to the host.
                continue
            sequence.unread -= len(tokens)
            for token, logprob, entropy in zip(tokens, logprobs, entropies, strict=True):
                sequence.draft.add(int(token), logprob, entropy)
            if sequence.draft.completion:
                self.scheduler.retire(sequence)
                finished.append((sequence.request, sequence.draft.completion))
        return finished

    def _make_room(self) -> None:
        """The cache grows to what the open requests can use, as far as its budget goes."""
        scheduler, cache = self.scheduler, self.runner.cache
        self._has_new_requests = False
        least, most = scheduler.pages_wanted()
        if most > cache.pages:
            pages = max(least, min(max(most, 2 * cache.pages), self._budget()))
            if pages > cache.pages:
                cache.resize(pages)
                scheduler.pool.grow(pages)
        self.runner.capture_up_to(min(scheduler.max_rows, len(scheduler.running) + len(scheduler.waiting)))

    def _budget(self) -> int:
        """In pages."""
        if self.cache_tokens:
            return pages_for(self.cache_tokens)
        cache = self.runner.cache
        page_bytes, room = PAGE * cache.token_bytes, CPU_CACHE_BYTES
        if self.device.type == "cuda":
            unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
            free = torch.cuda.mem_get_info(self.device)[0] + unused + cache.pages * page_bytes
            room = int(free * GPU_CACHE_SHARE)
        return room // page_bytes

    @torch.inference_mode()
    def _forget(self) -> None:
        self.scheduler = Scheduler(self.scheduler.max_rows, self.scheduler.burst)
        self.runner.cache.resize(0)
        self._unread.clear()
        self._has_new_requests = False
