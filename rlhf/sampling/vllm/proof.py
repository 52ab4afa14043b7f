"""Proves that vLLM has the trainer's weights: at the start, and again once they have moved.

One small update moves a log-probability by less than any tolerance that rounding allows. So agreement alone cannot
show that an update arrived. The second proof asks whether vLLM's figures for fixed tokens moved when the trainer's did.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from rlhf.errors import TrainingError, UserError
from rlhf.kernels.types import Drawing
from rlhf.models.fast_path import random_tokens
from rlhf.models.packing import Example
from rlhf.models.policy import Policy
from rlhf.models.proofs import output_disagreement
from rlhf.runtime.runtime import Runtime
from rlhf.sampling.base import Request, Sampling
from rlhf.sampling.stopping import StopRule
from rlhf.sampling.vllm.backend import Backend
from rlhf.sampling.vllm.requests import Requests
from rlhf.types import Completion, ModelInput

T = TypeVar("T")

PROBES, PROMPT_TOKENS, NEW_TOKENS = 8, 4, 8
FLOAT32_NOISE = 1e-6
VISIBLE_IN_16_BITS = 1e-3
"""An update that moves every probe's log-probabilities by this much cannot leave all of vLLM's bits as they were."""


class Figures(NamedTuple):
    """The log-probabilities of the probes' tokens, [probes, tokens]."""

    trainer: Tensor
    vllm: Tensor


class WeightsProof:
    def __init__(self, policy: Policy, backend: Backend, requests: Requests, runtime: Runtime) -> None:
        self._policy, self._backend, self._requests, self._processes = policy, backend, requests, runtime.processes
        settings = backend.settings
        # A GPU multiplies float32 with fewer bits.
        are_on_cpu = settings.is_on_cpu and runtime.device.type == "cpu"
        self._is_exact = are_on_cpu and settings.dtype == runtime.dtype == torch.float32
        self._prompts = [random_tokens(policy.model, PROMPT_TOKENS, seed) for seed in range(PROBES)]
        self._probes: list[list[int]] = []
        self._start: Figures | None = None
        self.is_complete = False
        """True once an update has been large enough to judge."""

    def check(self) -> None:
        """After new weights were loaded. Every process must call this together."""
        temperature = self._policy.temperature if self._backend.settings.has_processed_logprobs else 1.0
        completions = self._ask(lambda: self._sample(temperature))
        sampled = [list(completion.ids) for completion in completions]
        found = torch.tensor([completion.logprobs for completion in completions])
        expected = self._by_trainer(sampled, temperature)
        scale = min(temperature, 1.0)  # A low temperature magnifies rounding errors along with the logits.
        disagreement = output_disagreement(found * scale, expected * scale, self._is_exact)

        self._probes = self._probes or sampled
        now = Figures(self._by_trainer(self._probes, 1.0), torch.tensor(self._ask(self._by_vllm)))
        is_complete = self._processes.on_each(lambda: self._judge(disagreement, now))
        self.is_complete = all(self._processes.gather(is_complete))

    def _judge(self, disagreement: str | None, now: Figures) -> bool:
        if self._start is None:
            if disagreement:
                raise UserError(
                    f"vLLM was given the trainer's weights, but {disagreement}. It runs another model or config than "
                    "model.name's, or computes this one differently. Serve model.name itself with no quantisation or "
                    "overrides, or use rollout.engine=builtin."
                )
            self._start = now
            return False

        moved, followed = now.trainer - self._start.trainer, now.vllm - self._start.vllm
        distance = moved.abs().mean().item()
        if self._is_exact:
            noise = (self._start.vllm - self._start.trainer).abs().mean().item()
            is_visible = distance > 10 * max(noise, FLOAT32_NOISE)
            has_followed = (followed - moved).abs().mean().item() < distance / 2
        else:  # Rounding swallows a part of each update, and turns the rest into noise.
            is_visible = moved.abs().mean(1).min().item() > VISIBLE_IN_16_BITS
            has_followed = bool(followed.any())
        if disagreement or (is_visible and not has_followed):
            missed = (followed - moved).abs().mean().item()
            raise TrainingError(
                f"vLLM did not take the trainer's new weights. The trainer's log-probabilities have moved by "
                f"{distance:.2g}, and vLLM's by {followed.abs().mean().item():.2g}, which leaves them {missed:.2g} "
                "apart. Look in vLLM's log for weights that it did not load, and check that rollout.vllm.url is one "
                "server and not a proxy for several. Or use rollout.engine=builtin."
            )
        return is_visible

    def _ask(self, question: Callable[[], T]) -> T:
        """Only one process asks a server, since what else is in its batch changes the last bits."""
        return (self._processes.on_main if self._backend.settings.is_shared else self._processes.on_each)(question)

    def _sample(self, temperature: float) -> list[Completion]:
        sampling = Sampling(StopRule(NEW_TOKENS), Drawing(temperature))
        requests = [Request(ModelInput(prompt), key, sampling) for key, prompt in enumerate(self._prompts)]
        for request in requests:
            self._requests.submit(request)
        completions: dict[Request, Completion] = {}
        while len(completions) < len(requests):
            completions.update(self._requests.step())
        return [completions[request] for request in requests]

    def _by_vllm(self) -> list[list[float]]:
        pairs = zip(self._prompts, self._probes, strict=True)
        return [self._backend.prompt_logprobs(prompt + ids)[-NEW_TOKENS:] for prompt, ids in pairs]

    @torch.no_grad()
    def _by_trainer(self, completions: list[list[int]], temperature: float) -> Tensor:
        policy = self._policy
        examples = [
            Example.predicting(ModelInput(prompt), ids) for prompt, ids in zip(self._prompts, completions, strict=True)
        ]
        own_temperature, policy.temperature = policy.temperature, temperature
        try:
            return policy(examples).cpu().view(PROBES, NEW_TOKENS)
        finally:
            policy.temperature = own_temperature
