"""Our own sampler: shared prompts, a preallocated cache, and a batch that is refilled as rows finish."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from rlhf.models.packing import MIN_SHARED_TOKENS, shared_length
from rlhf.runtime.usage import release_cached_memory
from rlhf.sampling.cache import CacheShape
from rlhf.sampling.decoder import Decoder
from rlhf.sampling.packed import packed_for_decoding
from rlhf.sampling.sampler import OnFinished, Request, Sampling
from rlhf.sampling.scheduler import Replay, Scheduler
from rlhf.sampling.weights import SamplerWeights

# Past these, more rows make a token no cheaper and only take memory for logits.
CPU_MAX_ROWS = 128
GPU_MAX_ROWS = 1024
CPU_CACHE_BYTES = 2**30


@dataclass
class FastSampler:
    name = "engine"
    weights: SamplerWeights
    prefill_tokens: int
    cache_tokens: int | None = None
    pack_weights: bool = False
    recorder: Callable[[], Replay] | None = None
    """With one, shapes are static and the host looks at the tokens only now and then."""

    def refresh(self) -> None:
        self.weights.refresh()

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], sampling: Sampling, on_finished: OnFinished) -> None:
        if not requests:
            return
        policy, shape = self.weights.policy, self._shape(requests, sampling.stop.max_new_tokens)
        decoder = Decoder(policy, shape, sampling, static=self.recorder is not None)
        replay = self.recorder() if self.recorder else lambda _, step: step()
        with packed_for_decoding(policy, shape.rows) if self.pack_weights else nullcontext():
            Scheduler(decoder, requests, self.prefill_tokens, replay).run(on_finished)

    def release(self) -> None:
        release_cached_memory(self.weights.policy.device)

    def _shape(self, requests: Sequence[Request], max_new_tokens: int) -> CacheShape:
        cached = [request.prompt[:-1] for request in requests]
        prefix = shared_length(min(cached), max(cached))  # What the first and last in order share, all do.
        prefix = prefix if prefix >= MIN_SHARED_TOKENS else 0
        prompt_width = max(map(len, cached)) - prefix
        if self.recorder:  # A GPU's bf16 products are fastest on multiples of 8.
            prefix -= prefix % 8
            prompt_width = -(-(max(map(len, cached)) - prefix) // 8) * 8
        group_size = max(len(request.keys) for request in requests)

        def slots_for(rows: int) -> int:
            # Spare slots let new groups start while old ones have a straggler left.
            return min(len(requests), rows, 2 * -(-rows // group_size) + 1)

        most_rows = GPU_MAX_ROWS if self.weights.policy.device.type == "cuda" else CPU_MAX_ROWS
        rows, budget = min(most_rows, sum(len(request.keys) for request in requests)), self._budget()
        while rows > 1 and prefix + slots_for(rows) * prompt_width + rows * max_new_tokens > budget:
            rows -= 1
        return CacheShape(prefix, slots_for(rows), prompt_width, rows, max_new_tokens, group_size)

    def _budget(self) -> int:
        if self.cache_tokens:
            return self.cache_tokens
        policy, available = self.weights.policy, CPU_CACHE_BYTES
        if policy.device.type == "cuda":
            release_cached_memory(policy.device)
            available = torch.cuda.mem_get_info(policy.device)[0] // 2
        return available // (policy.cache_values_per_token * policy.compute_dtype.itemsize)
