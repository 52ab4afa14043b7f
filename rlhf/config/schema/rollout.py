"""The `rollout` keys."""

from dataclasses import dataclass, field
from typing import Annotated, Literal
from urllib.parse import urlsplit

from rlhf.config.schema.fields import Count, Fraction, NonNegative, Positive, PositiveCount, Range, Seconds
from rlhf.config.schema.limits import MAX_STEP_COMPLETIONS
from rlhf.errors import UserError
from rlhf.types import Record

TEMPERATURES = (0.01, 2.0)
"""vLLM raises a lower one to the first, and refuses one above the second."""
OUR_ARGUMENTS = ("model", "hf_config_path", "load_format", "logprobs_mode", "distributed_executor_backend")
PARALLEL_ARGUMENTS = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")


@dataclass
class VllmConfig:
    url: str | None = None
    """A running `vllm serve`, such as `http://127.0.0.1:8000`; null runs vLLM in the trainer's process. The run
    replaces the server's weights, so nothing else may use it."""
    weights_dir: str | None = None
    """Where weights are written for vLLM to read; null is the system's temporary folder. A server on another machine
    must see it under the same path."""
    concurrency: PositiveCount = 512
    """The most requests that one process has open at the server."""
    timeout: Seconds = 1800.0
    """How long to wait for one answer from the server."""
    kwargs: Record = field(default_factory=dict)
    """Further arguments of `vllm.LLM` in the trainer's process, such as `gpu_memory_utilization`."""

    def check(self, engine: str, temperatures: dict[str, float | None]) -> None:
        """`temperatures` are those that will be sampled at, by key."""
        if engine != "vllm":
            return
        if self.url is not None and not _is_http_address(self.url):
            raise UserError(f"rollout.vllm.url must look like http://127.0.0.1:8000, not {self.url!r}.")
        if self.url and self.kwargs:
            raise UserError("rollout.vllm.kwargs cannot change a running server. Give them to `vllm serve` as flags.")
        for name, value in self.kwargs.items():
            if name in OUR_ARGUMENTS:
                raise UserError(f"rollout.vllm.kwargs.{name} is set by the trainer. Leave it out.")
            if name in PARALLEL_ARGUMENTS and value != 1:
                raise UserError(
                    f"rollout.vllm.kwargs.{name}: each process has a whole vLLM of its own. To spread one over several "
                    f"devices, start `vllm serve --{name.replace('_', '-')} {value}` and set rollout.vllm.url."
                )
        low, high = TEMPERATURES
        for key, temperature in temperatures.items():
            if temperature and not low <= temperature <= high:
                raise UserError(
                    f"{key}: vLLM samples at {low:g} to {high:g}. Stay there, or use rollout.engine=builtin."
                )


@dataclass
class SamplingConfig:
    max_new_tokens: PositiveCount = 512
    """The most tokens in a completion."""
    top_p: Annotated[float, Range(above=0, at_most=1)] = 1.0
    """Sample from the likeliest tokens that together hold this much probability. Like `top_k` and `min_p`, it biases
    the gradient, and `rlhf train` warns of that."""
    top_k: Count | None = None
    """Sample from this many of the likeliest tokens; null or 0 is all of them."""
    min_p: Fraction = 0.0
    """Sample from the tokens that are at least this fraction as likely as the likeliest."""
    stop: list[str] = field(default_factory=list)
    """Strings that end a completion. They stay in its text."""
    stop_ids: list[Count] = field(default_factory=list)
    """Token ids that end a completion, besides the model's own."""
    cache_tokens: PositiveCount | None = None
    """The size of the sampler's paged cache, in tokens. With null it takes up to 1 GiB on a CPU, and up to 70% of the
    free memory on a GPU. When it is full, the youngest completion waits and is computed again, which changes no
    result."""
    cuda_graphs: bool = True
    """Decode with CUDA graphs on a GPU. They replay a recorded step, which saves launching each of its kernels."""
    engine: Literal["builtin", "vllm"] = "builtin"
    """What samples: the built-in engine, or vLLM."""
    vllm: VllmConfig = field(default_factory=VllmConfig)


@dataclass
class RolloutConfig(SamplingConfig):
    prompts_per_step: PositiveCount = 32
    """Prompts in a step, over all processes."""
    group_size: PositiveCount = 8
    """Completions for each prompt. Together they are called a group."""
    temperature: Positive = 1.0
    """Divides the logits, in sampling and in training."""
    max_refills: Count = 0
    """The most further rounds of sampling in a step, to replace groups whose rewards are all equal."""
    lag: Count = 0
    """How many steps old the weights are that sample a step's completions. Sampling and scoring can then run beside
    training. Step t trains on samples from the weights after step t-1-lag, or the starting ones."""
    processes: Count = 0
    """How many of the launched processes only sample and score. The others only train. With 0, each does both."""


@dataclass
class InferenceRolloutConfig(SamplingConfig):
    temperature: NonNegative = 1.0
    """The sampling temperature; 0 is greedy. A run of `rlhf train` brings its own."""


def _is_http_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and url.isprintable()
    except ValueError:
        return False


def check_step_size(rollout: RolloutConfig) -> None:
    """Every process holds all of a step's completions, so no setting that saves memory would help."""
    completions = rollout.prompts_per_step * rollout.group_size
    if completions <= MAX_STEP_COMPLETIONS < completions * (rollout.lag + 1):
        raise UserError(
            f"rollout.lag={rollout.lag} keeps {completions * (rollout.lag + 1):,} completions waiting, and the limit "
            f"is {MAX_STEP_COMPLETIONS:,}. Lower it. To try anyway, add train.check_memory=false."
        )
    if completions <= MAX_STEP_COMPLETIONS:
        return
    larger = "rollout.group_size" if rollout.group_size > rollout.prompts_per_step else "rollout.prompts_per_step"
    raise UserError(
        f"rollout.group_size={rollout.group_size} and rollout.prompts_per_step={rollout.prompts_per_step} make "
        f"{completions:,} completions in one step, and the limit is {MAX_STEP_COMPLETIONS:,}. Lower {larger}. "
        "To try anyway, add train.check_memory=false."
    )
