"""The keys of `rollout.vllm`."""

from dataclasses import dataclass, field

from rlhf.config.fields import Seconds
from rlhf.types import Record


@dataclass
class VllmConfig:
    url: str | None = None
    """A running `vllm serve`, such as `http://127.0.0.1:8000`; null runs vLLM in the trainer's process. The run
    replaces the server's weights, so nothing else may use it."""
    timeout: Seconds = 1800.0
    """How long to wait for one answer from the server."""
    kwargs: Record = field(default_factory=dict)
    """Further arguments of `vllm.LLM` in the trainer's process, such as `gpu_memory_utilization`."""
