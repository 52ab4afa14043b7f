"""The fast path in bf16 against the plain one. Both round, so each is judged by its distance from float32."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.config.schema import ComputeConfig, SamplingConfig
from rlhf.experience.rollouts import Completion
from rlhf.models.head import Objective
from rlhf.models.kernels import cpu_flash_attention, varlen_flash_attention
from rlhf.models.loading import Source, load_language_model
from rlhf.models.packing import Example
from rlhf.models.placement import settle
from rlhf.models.policy import Policy
from rlhf.runtime.engine import Runtime
from rlhf.sampling.graphs import CudaGraphs
from rlhf.sampling.sampler import Request, Sampler, Sampling
from rlhf.sampling.selection import build_sampler
from rlhf.sampling.stopping import StopRule
from scripts.gpu_check.workshop import Workshop, require

SLACK = 3
"""How many times the plain path's rounding error the fast path may have."""


def agreement(shop: Workshop, shape: str) -> str:
    # The prompts are longer than a sliding window, and the completions outgrow the first CUDA graph's width.
    shared, own, new_tokens = (20, 12, 20) if shop.tiny else (480, 120, 160)
    runtime, longest = Runtime(ComputeConfig(precision="bf16")), shared + own + new_tokens
    fast, plain = (_policy(shop.model(shape), runtime, longest, fast_path) for fast_path in (True, False))
    # This cache holds only some of the rows at once, so finished ones are replaced.
    sampler = build_sampler(fast, runtime, SamplingConfig(cache_tokens=shared + 4 * own + 10 * new_tokens))
    written = _sample(sampler, fast, shared, own, new_tokens)
    examples = [Example.predicting(prompt, completion.ids) for prompt, completion in written]
    sampled = torch.tensor([logprob for _, completion in written for logprob in completion.logprobs])

    fast_logprobs, fast_gradient = _backward(fast, examples, rows=len(examples))
    plain_logprobs, plain_gradient = _backward(plain, examples, rows=2)
    plain.compute_dtype = torch.float32
    logprobs, gradient = _backward(plain, examples, rows=2)
    by_sampler, by_fast, by_plain = ((one - logprobs).abs().mean() for one in (sampled, fast_logprobs, plain_logprobs))
    fast_error, plain_error = ((one - gradient).norm() / gradient.norm() for one in (fast_gradient, plain_gradient))

    kernel, recorder = (cpu_flash_attention, None) if shop.tiny else (varlen_flash_attention, CudaGraphs)
    conditions = {
        f"the kernel {kernel.__name__}": fast.kernel is kernel,
        "the fast sampler, with CUDA graphs on a GPU": getattr(sampler, "recorder", "plain") is recorder,
        "log-probabilities as exact as the plain path's": bool(by_fast <= SLACK * by_plain),
        "a sampler as exact as the plain path": bool(by_sampler <= SLACK * by_plain),
        "a gradient as exact as the plain path's": bool(fast_error <= SLACK * plain_error),
    }
    return require(
        conditions,
        f"from float32, log-probabilities are off by {by_fast:.1e} (sampler {by_sampler:.1e}, plain {by_plain:.1e}) "
        f"and the gradient by {fast_error:.1e} (plain {plain_error:.1e})",
    )


def _policy(folder: str, runtime: Runtime, longest: int, fast_path: bool) -> Policy:
    policy = Policy(load_language_model(Source("model.name", folder), torch.float32))
    settle(policy, runtime, longest, fast_path=fast_path)
    return policy


def _sample(
    sampler: Sampler, policy: Policy, shared: int, own: int, new_tokens: int
) -> list[tuple[list[int], Completion]]:
    """Four groups of four, whose prompts start alike and whose lengths differ."""
    rng, vocabulary = random.Random(0), range(policy.model.config.vocab_size)
    start = rng.choices(vocabulary, k=shared)
    prompts = [start + rng.choices(vocabulary, k=own * share // 4) for share in (1, 4, 2, 3)]
    requests = [Request(prompt, [rng.getrandbits(62) for _ in range(4)]) for prompt in prompts]
    groups: dict[int, list[Completion]] = {}
    sampler.refresh()
    sampler.generate(requests, Sampling(StopRule(new_tokens, vocabulary[::new_tokens])), groups.__setitem__)
    return [(prompt, completion) for index, prompt in enumerate(prompts) for completion in groups[index]]


def _backward(policy: Policy, examples: Sequence[Example], rows: int) -> tuple[Tensor, Tensor]:
    """The log-probabilities, and the gradient of their sum."""
    objective, parts = Objective(lambda logprobs, _entropy, _span: logprobs.sum()), []
    for start in range(0, len(examples), rows):
        loss, logprobs = policy(examples[start : start + rows], objective)
        loss.backward()
        parts.append(logprobs.cpu())
    gradient = torch.cat([weight.grad.flatten() for weight in policy.parameters() if weight.grad is not None])
    policy.zero_grad()
    return torch.cat(parts), gradient
