"""What every vLLM is held to: the small stand-ins, and the real one."""

import copy
from dataclasses import replace

import pytest
import torch

from rlhf.config.schema.model import LoraConfig
from rlhf.config.schema.rollout import SamplingConfig, VllmConfig
from rlhf.models.peft.lora import add_lora
from rlhf.sampling.base import SamplingParams
from rlhf.sampling.selection import build_sampler
from rlhf.sampling.stopping import StopRule
from tests.sampling.helpers import generate
from tests.support import oracle
from tests.support.tiny import tiny_tokenizer

PROMPTS = [[7], [5, 6, 7, 8]]
STOP = StopRule(6, range(3, 261, 8))


class Trainer:
    """A policy with its sampler, and a plain transformers model with the same weights."""

    def __init__(self, model, sampling=None, lora_rank=0, precision="fp32", **vllm):
        self.sampling = sampling = sampling or SamplingParams(STOP)
        if lora_rank:
            add_lora(model, LoraConfig(rank=lora_rank), seed=0)
        self.plain = copy.deepcopy(model)
        self.policy, runtime = oracle.prepared_policy(model, sampling.temperature or 1.0, precision=precision)
        truncation = {"top_k": sampling.top_k, "top_p": sampling.top_p, "min_p": sampling.min_p}
        config = SamplingConfig(engine="vllm", vllm=VllmConfig(**vllm), **truncation)
        self.sampler = build_sampler(self.policy, runtime, config)
        self._generator = torch.Generator().manual_seed(0)

    @torch.no_grad()
    def update(self, size=0.01):
        """Like Adam's first step, it moves every trained weight by its learning rate."""
        for weight in self.policy.parameters():
            if weight.requires_grad:
                weight += size * torch.randn(weight.shape, generator=self._generator).sign()
        self.plain.load_state_dict(self.policy.model.state_dict())

    def sample(self, stop=STOP, prompts=PROMPTS, samples=2):
        return generate(self.sampler, prompts, replace(self.sampling, stop=stop), samples)

    @torch.no_grad()
    def check_samples(self, stop=STOP, prompts=PROMPTS, samples=2):
        """Against one unpadded pass each."""
        sampling, results = self.sampling, self.sample(stop, prompts, samples)
        for request, one in results:
            distributions = oracle.distributions(self.plain, request.prompt.ids, one.ids, sampling.temperature or 1.0)
            expected = distributions[range(len(one.ids)), one.ids]
            assert one.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
            assert one.entropy == pytest.approx(-expected.sum().item(), abs=1e-2)
            if likeliest := (sampling.top_k if sampling.temperature else 1):
                assert (distributions > expected[:, None]).sum(1).max() < likeliest
            reasons = [stop.reason(one.ids[:length]) for length in range(1, len(one.ids) + 1)]
            assert reasons == [None] * (len(one.ids) - 1) + [one.finish_reason] and one.finish_reason
        return [one for _, one in results]


def check_updates(trainer, prompts=PROMPTS):
    """The same prompts each time, so a stale prefix cache shows."""
    for _ in range(3):
        trainer.check_samples(prompts=prompts)
        trainer.update()


def check_stop_strings(trainer):
    strings = list("abcdefghijklmnopqrstuvwxyz")  # More than a server takes.
    completions = trainer.check_samples(StopRule(12, strings=strings, tokenizer=tiny_tokenizer()), samples=3)
    assert any(one.finish_reason == "stop" and len(one.ids) < 12 for one in completions)


def check_seeds(trainer):
    first, again = (trainer.check_samples(StopRule(4), [[7], [7]], samples=3) for _ in range(2))
    assert [one.ids for one in first] == [one.ids for one in again]
    assert len({tuple(one.ids) for one in first}) == 6
