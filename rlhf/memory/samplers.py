"""Whether sampling fits. Sharding does not help with that, since a process that samples holds the whole model."""

import math
from dataclasses import replace

from rlhf.memory.estimate import MemoryEstimate, RunShape

VLLM_SHARE = 0.6
"""Of a server's memory, what its weights should take at most. The rest is for its cache."""


def sampling_estimate(run: RunShape) -> MemoryEstimate:
    """Of a process that only samples and scores. It holds the policy frozen, as a base under LoRA is."""
    processes = run.sampling_processes or run.processes
    alone = replace(run, processes=processes, sampling_processes=0, sharding="ddp", rank=run.rank or 1)
    needs = alone.estimate()
    held = ("weights", "reward models", "sampler's copy", "sampler's graphs", "torch itself")
    return MemoryEstimate({name: needs.always[name] for name in held}, {"sampling": needs.phases.get("sampling", {})})


def too_large_to_sample(run: RunShape) -> str | None:
    """What to tell the user if the policy's weights alone are more than one device has."""
    weights = run.model.weights * run.width
    if not run.step.is_sampled or run.has_server or run.quantize or weights < run.capacity:
        return None
    devices = 2 ** math.ceil(math.log2(weights / (run.capacity * VLLM_SHARE)))
    return (
        f"A process that samples needs the whole model, and its {weights / 1e9:.1f} GB do not fit on one device. "
        f"A vLLM server can split it: start `vllm serve` with --tensor-parallel-size {devices} on other devices, and "
        "add rollout.engine=vllm rollout.vllm.url=http://HOST:8000."
    )
