"""The `rollout` keys."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Interval

from rlhf.config.schema.fields import (
    NOT_INHERITED,
    SCALE,
    SPEED,
    Count,
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    Seconds,
    is_http_address,
)
from rlhf.config.schema.limits import MAX_LAG, MAX_STEP_COMPLETIONS, require_at_most
from rlhf.errors import UserError
from rlhf.types import Record

VLLM_TEMPERATURES = (0.01, 2.0)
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

    def check(self) -> None:
        if self.url is not None and not is_http_address(self.url):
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


@dataclass
class SamplingConfig:
    max_new_tokens: PositiveCount = field(default=512, metadata=SCALE)
    """The most tokens in a completion."""
    top_p: Annotated[float, Interval(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that together hold this much probability. Like `top_k` and `min_p`, it biases
    the gradient, and `rlhf train` warns of that."""
    top_k: Count | None = None
    """Sample from this many of the likeliest tokens; null or 0 is all of them."""
    min_p: Fraction = 0.0
    """Sample from the tokens that are at least this fraction as likely as the likeliest."""
    stop: list[str] = field(default_factory=list, metadata=SCALE)
    """Strings that end a completion. They stay in its text."""
    stop_ids: list[Count] = field(default_factory=list, metadata=SCALE)
    """Token ids that end a completion, besides the model's own."""
    cache_tokens: PositiveCount | None = field(default=None, metadata=SPEED)
    """The size of the sampler's paged cache, in tokens. With null it takes up to 3 GiB or an eighth of the memory on a
    CPU, and up to 70% of the free memory on a GPU. When it is full, the youngest completion waits and is computed
    again, which changes no result."""
    cuda_graphs: bool = field(default=True, metadata=SPEED)
    """Decode with CUDA graphs on a GPU. They replay a recorded step, which saves launching each of its kernels."""
    # Sampling through a run's vLLM server would replace the weights that the run may be sampling from.
    engine: Literal["builtin", "vllm"] = field(default="builtin", metadata=NOT_INHERITED)
    """What samples: the built-in engine, or vLLM."""
    vllm: VllmConfig = field(default_factory=VllmConfig, metadata=SPEED | NOT_INHERITED)
    temperature: NonNegative = field(default=1.0, metadata=SCALE)
    """The sampling temperature; 0 is greedy. A run of `rlhf train` brings its own."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    def check(self) -> None:
        if "" in self.stop:
            raise UserError("rollout.stop holds an empty string, which would end every completion. For none, write [].")
        if self.engine == "vllm":
            self.vllm.check()
        self.check_temperature("rollout")

    def check_temperature(self, section: str) -> None:
        """`section` is the one that set it."""
        low, high = VLLM_TEMPERATURES
        if self.engine == "vllm" and not self.is_greedy and not low <= self.temperature <= high:
            raise UserError(
                f"{section}.temperature: vLLM samples at {low:g} to {high:g}. "
                "Stay there, or use rollout.engine=builtin."
            )

    def require_variety(self) -> None:
        if self.is_greedy:
            raise UserError("At rollout.temperature=0 all completions of a prompt are the same. Raise it, or take one.")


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
    processes: Count = field(default=0, metadata=SPEED)
    """How many of the launched processes only sample and score. The others only train. With 0, each does both."""

    def check(self) -> None:
        super().check()
        require_at_most("rollout.lag", self.lag, MAX_LAG)
        if self.max_refills and self.group_size == 1:
            raise UserError(
                "rollout.max_refills replaces groups whose rewards are all equal, as every group of one is. "
                "Raise rollout.group_size, or set rollout.max_refills=0."
            )

    def check_step_size(self) -> None:
        """Every process holds all of a step's completions, so no setting that saves memory would help."""
        completions = self.prompts_per_step * self.group_size * (self.lag + 1)
        if completions > MAX_STEP_COMPLETIONS:
            largest = max(("prompts_per_step", "group_size", "lag"), key=lambda name: getattr(self, name))
            raise UserError(
                f"rollout.group_size={self.group_size}, rollout.prompts_per_step={self.prompts_per_step} and "
                f"rollout.lag={self.lag} hold {completions:,} completions at once, and the limit is "
                f"{MAX_STEP_COMPLETIONS:,}. Lower rollout.{largest}. To try anyway, add train.check_memory=false."
            )
