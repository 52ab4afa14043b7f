"""vLLM as a `Sampler`."""

import logging
from collections import deque
from dataclasses import replace
from uuid import uuid4

import torch

from rlhf.config.schema.rollout import SamplingConfig
from rlhf.errors import UserError
from rlhf.models.packing import Example
from rlhf.models.policy import Policy
from rlhf.runtime.runtime import Runtime
from rlhf.sampling.base import Finished, Request
from rlhf.sampling.vllm.backend import Backend, Update
from rlhf.sampling.vllm.colocated import Colocated
from rlhf.sampling.vllm.proof import WeightsProof
from rlhf.sampling.vllm.requests import Requests
from rlhf.sampling.vllm.server import Server
from rlhf.sampling.vllm.weights import checksums, gather_adapter, gather_weights, lora_rank
from rlhf.types import Completion

logger = logging.getLogger(__name__)


class VllmSampler:
    name = "vllm"

    def __init__(self, policy: Policy, runtime: Runtime, config: SamplingConfig) -> None:
        """Every process must call this together. It reads no weight."""
        self._policy, self._runtime = policy, runtime
        is_truncated = bool(config.top_k or config.top_p < 1 or config.min_p)

        self._backend: Backend
        if config.vllm.url:
            self._backend = runtime.processes.on_each(lambda: Server(config.vllm, policy, runtime.processes.is_main))
        else:  # Not in `on_each`: if one fails to start, the others are left in collectives of vLLM's own.
            self._backend = Colocated(config, policy, runtime, processed_logprobs=not is_truncated)
        settings = self._backend.settings
        # vLLM adds an adapter's output to the base's when that is already rounded, which in 16 bits loses a small one.
        keeps_adapters_effect = settings.dtype == torch.float32
        self._sends_adapter = settings.takes_adapters and keeps_adapters_effect and lora_rank(policy) > 0
        if lora_rank(policy) and settings.takes_adapters and not keeps_adapters_effect:
            logger.info("vLLM gets all weights, with LoRA merged in: in 16 bits its own adapters lose small updates.")
        if lora_rank(policy) and settings.is_shared and keeps_adapters_effect and not settings.takes_adapters:
            logger.info(
                "The server gets all weights at every step, with LoRA merged in. To send only the adapter, start it "
                "with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True."
            )
        # Ours come after the temperature and before any truncation, and vLLM has no such mode.
        self._recomputes_logprobs = is_truncated if settings.has_processed_logprobs else policy.temperature != 1
        if self._recomputes_logprobs:
            _explain_recomputing(policy.temperature, is_truncated, runtime.sharded)

        self._requests = Requests(self._backend)
        self._proof = WeightsProof(policy, self._backend, self._requests, runtime)
        self._loaded_checksums: list[int] | None = None

    def load_weights(self) -> None:
        processes = self._runtime.processes
        current = checksums(self._policy)
        # The gather also waits until no process is sampling from a shared server.
        has_changed = any(processes.gather(current != self._loaded_checksums))
        if has_changed or self._backend.is_asleep:
            version = processes.broadcast(f"rlhf-{uuid4().hex}")
            processes.on_each(lambda: self._send(version))
            self._loaded_checksums = current
        if has_changed and not self._proof.is_complete:
            self._proof.check()

    def submit(self, request: Request) -> None:
        self._requests.submit(request)

    def step(self) -> Finished:
        return [(request, self._with_our_logprobs(request, one)) for request, one in self._requests.step()]

    def release(self) -> None:
        self._requests.drop_all()
        self._backend.sleep()

    def _send(self, version: str) -> None:
        adapter = gather_adapter(self._policy) if self._sends_adapter else None
        weights = None
        # An adapter's base is sent too, once: a server may still hold what an earlier run gave it.
        if adapter is None or self._loaded_checksums is None:
            # On a CPU, vLLM keeps a packed copy of a tied head, and renews it only if the head comes by its own name.
            settings, merge_lora = self._backend.settings, adapter is None
            weights = gather_weights(
                self._policy, settings.dtype, merge_lora=merge_lora, repeat_tied=settings.is_on_cpu
            )
        try:
            self._backend.load(Update(version, weights, adapter))
        finally:
            if weights and self._runtime.sharded:  # The other processes wait for this one's shards.
                deque(weights, maxlen=0)

    @torch.no_grad()
    def _with_our_logprobs(self, request: Request, completion: Completion) -> Completion:
        """Those of an evaluation at another temperature are never read."""
        if not self._recomputes_logprobs or request.sampling.drawing.temperature != self._policy.temperature:
            return completion
        logprobs = self._policy([Example.predicting(request.prompt, completion.ids)]).tolist()
        return replace(completion, logprobs=logprobs, entropy=-sum(logprobs))


def _explain_recomputing(temperature: float, is_truncated: bool, is_sharded: bool) -> None:
    if not is_truncated:
        cause = f"This server's log-probabilities leave out the temperature of {temperature:g}"
        remedy = "start it with --logprobs-mode processed_logprobs"
    elif temperature == 1:
        cause = "This server's log-probabilities are those after rollout.top_k, top_p and min_p"
        remedy = "start it with --logprobs-mode raw_logprobs"
    else:
        cause = "vLLM has no log-probabilities that come after the temperature but before top-k, top-p and min-p"
        remedy = "sample at temperature 1, or without rollout.top_k, top_p and min_p"
    if is_sharded:
        raise UserError(f"{cause}, and a sharded trainer cannot compute them while it samples. Instead, {remedy}.")
    logger.warning("%s, so the trainer computes them, which is slower. To avoid that, %s.", cause, remedy)
