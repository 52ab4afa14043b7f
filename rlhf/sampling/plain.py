"""The sampler for any model: transformers' own `generate` and cache, with our random numbers and stop rule."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import GenerationConfig

from rlhf.models.loading import quiet_transformers
from rlhf.runtime.usage import release_cached_memory
from rlhf.sampling.drawing import draw
from rlhf.sampling.sampler import OnFinished, Request, Sampling
from rlhf.sampling.stopping import Draft
from rlhf.sampling.weights import SamplerWeights

DEFAULT_CACHE_TOKENS = 32768


@dataclass
class PlainSampler:
    name = "plain"
    weights: SamplerWeights
    cache_tokens: int | None = None

    def refresh(self) -> None:
        self.weights.refresh()

    def generate(self, requests: Sequence[Request], sampling: Sampling, on_finished: OnFinished) -> None:
        drafts = [[Draft(sampling.stop) for _ in request.keys] for request in requests]
        # Only prompts of one length share a batch: left padding leaks into some recurrent and convolution layers.
        by_length: dict[int, list[tuple[list[int], int, Draft]]] = defaultdict(list)
        for request, group in zip(requests, drafts, strict=True):
            by_length[len(request.prompt)] += [(request.prompt, *row) for row in zip(request.keys, group, strict=True)]
        for length, rows in by_length.items():
            size = max(1, (self.cache_tokens or DEFAULT_CACHE_TOKENS) // (length + sampling.stop.max_new_tokens))
            for start in range(0, len(rows), size):
                self._write(rows[start : start + size], sampling)
        for index, group in enumerate(drafts):
            on_finished(index, [draft.completion for draft in group if draft.completion])

    def release(self) -> None:
        release_cached_memory(self.weights.policy.device)

    def _write(self, rows: list[tuple[list[int], int, Draft]], sampling: Sampling) -> None:
        policy = self.weights.policy
        model, device = policy.model, policy.device
        prompts = torch.tensor([prompt for prompt, _, _ in rows], device=device)
        keys = torch.tensor([key for _, key, _ in rows], device=device)
        drafts = [draft for _, _, draft in rows]

        def force_our_draw(ids: Tensor, logits: Tensor) -> Tensor:
            positions = torch.full_like(keys, ids.shape[1] - prompts.shape[1])
            drawn = draw(logits.float() / (sampling.temperature or 1.0), keys, positions, sampling)
            for draft, (token, logprob, entropy) in zip(drafts, drawn.T.tolist(), strict=True):
                draft.add(int(token), logprob, entropy)
            return torch.zeros_like(logits).scatter_(1, drawn[0].long()[:, None], 1.0)

        def finished(*_: Tensor, **__: object) -> Tensor:
            return torch.tensor([draft.completion is not None for draft in drafts], device=device)

        own_settings, kernel = model.generation_config, policy.kernel
        model.generation_config = GenerationConfig(max_new_tokens=sampling.stop.max_new_tokens, use_cache=True)
        policy.use_kernel(None)
        try:
            with quiet_transformers(), policy.autocast():
                model.generate(
                    prompts,
                    attention_mask=torch.ones_like(prompts),
                    logits_processor=[force_our_draw],
                    stopping_criteria=[finished],
                )
        finally:
            model.generation_config = own_settings
            policy.use_kernel(kernel)
