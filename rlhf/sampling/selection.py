"""Picks the fastest sampler whose log-probabilities match the model's own forward pass."""

import logging
from functools import partial

import torch

from rlhf.config.schema import SamplingConfig
from rlhf.experience.rollouts import Completion
from rlhf.models.fast_path import attempt, disagreement, probe_prompts
from rlhf.models.packing import Example
from rlhf.models.placement import compile_layers
from rlhf.models.policy import Policy
from rlhf.runtime.engine import Runtime
from rlhf.sampling.fast import FastSampler
from rlhf.sampling.graphs import CudaGraphs
from rlhf.sampling.plain import PlainSampler
from rlhf.sampling.sampler import Request, Sampler, Sampling
from rlhf.sampling.stopping import StopRule
from rlhf.sampling.weights import SamplerWeights

logger = logging.getLogger(__name__)


def build_sampler(policy: Policy, runtime: Runtime, config: SamplingConfig, *, compiled: bool = False) -> Sampler:
    """Call this before the policy is sharded."""
    weights = SamplerWeights(policy, runtime)
    if compiled and weights.policy is not policy:
        compile_layers(weights.policy)
    fast = partial(FastSampler, weights, runtime.micro_batch_tokens, config.cache_tokens)
    candidates = {}
    if runtime.device.type == "cuda" and config.cuda_graphs:
        candidates["CUDA graphs"] = fast(recorder=CudaGraphs)
    can_pack = runtime.device.type == "cpu" and runtime.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if can_pack and not compiled:
        candidates["packed weights"] = fast(pack_weights=True)
    candidates["the shared cache"] = fast()

    for name, sampler in candidates.items() if policy.packed else ():
        problem = attempt(partial(_sampler_problem, sampler, weights.policy))
        if problem is None:
            return sampler
        logger.warning("Sampling without %s, which is slower: %s.", name, problem)
    return PlainSampler(weights, config.cache_tokens)


@torch.no_grad()
def _sampler_problem(sampler: Sampler, policy: Policy) -> str | None:
    requests = [
        Request(prompt, [2 * index, 2 * index + 1]) for index, prompt in enumerate(probe_prompts(policy.model)[:2])
    ]
    groups: dict[int, list[Completion]] = {}
    sampler.generate(requests, Sampling(StopRule(3), policy.temperature), groups.__setitem__)
    written = [(requests[index].prompt, completion) for index, group in groups.items() for completion in group]
    expected = policy([Example.predicting(prompt, completion.ids) for prompt, completion in written])
    found = torch.tensor([logprob for _, completion in written for logprob in completion.logprobs])
    # A low temperature magnifies rounding errors along with the logits.
    scale = min(policy.temperature, 1.0)
    return disagreement(found * scale, expected.cpu() * scale, exact=policy.compute_dtype == torch.float32)
