import pytest
import torch

from rlhf.config.schema.rollout import SamplingConfig
from rlhf.kernels.decoding import torch_kernels
from rlhf.kernels.logits import draw
from rlhf.runtime.seeds import derive_seed
from rlhf.sampling.base import SamplingParams, SamplingRequest, complete
from rlhf.sampling.engine.engine import Engine
from rlhf.sampling.selection import build_sampler
from rlhf.sampling.stopping import StopRule
from rlhf.sampling.weights import SamplerWeights
from rlhf.types import ModelInput
from tests.support import oracle

START = list(range(30, 66))
UNRELATED = [[7], [*START, 1, 2, 3], [5, 6, 7, 8], [*START, 9]]
RELATED = [[*START, 1, 2, 3], START, [*START, 9], [*START, 4, 5, 6, 7, 8], [*START, 9]]
SAMPLING = SamplingParams(StopRule(12, range(0, 261, 8)), temperature=0.5)


def slow(*values):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def generate(sampler, prompts, sampling=SAMPLING, samples=3):
    requests = [
        SamplingRequest(ModelInput(prompt), derive_seed(index, sample), sampling)
        for index, prompt in enumerate(prompts)
        for sample in range(samples)
    ]
    return list(zip(requests, complete(sampler, requests), strict=True))


@torch.no_grad()
def assert_as_if_alone(results, model):
    """Every token is what one unpadded pass and that token's own random numbers give."""
    assert results
    for request, one in results:
        sampling, stop = request.sampling, request.sampling.stop
        distribution = oracle.distributions(model, request.prompt.ids, one.ids, sampling.temperature or 1.0)
        positions = torch.arange(len(one.ids))
        keys = torch.full_like(positions, request.key)
        tokens, logprobs, entropy = draw(distribution, keys, positions, *sampling.row)
        assert one.ids == tokens.tolist()
        assert one.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)
        assert one.entropy == pytest.approx(entropy.sum().item(), abs=1e-3)
        assert not stop.ids & set(one.ids[:-1])
        assert one.finish_reason == ("stop" if one.ids[-1] in stop.ids else "length")
        assert one.finish_reason == "stop" or len(one.ids) == stop.max_new_tokens


def sampler_for(model, temperature=SAMPLING.temperature, **settings):
    return build_sampler(*oracle.prepared_policy(model, temperature), SamplingConfig(**settings))


def engine_for(model, kernels=None, fused=True, prefill_tokens=64, precision="auto", **settings):
    """One that has not had to prove itself, so a fault is a failure and not a fallback."""
    kernels = kernels or torch_kernels()
    weights = SamplerWeights(*oracle.prepared_policy(model, precision=precision), kernels if fused else None)
    return Engine(weights, kernels, prefill_tokens=prefill_tokens, **settings)
