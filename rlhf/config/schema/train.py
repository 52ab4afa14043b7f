"""The `train` keys."""

from dataclasses import dataclass, field
from typing import Literal

from rlhf.config.schema.fields import (
    BOOKKEEPING,
    EXTENT,
    FIXED,
    SPEED,
    BelowOne,
    Count,
    NonNegative,
    Positive,
    PositiveCount,
    Seconds,
)


@dataclass
class ComputeConfig:
    micro_batch_tokens: PositiveCount | None = field(default=None, metadata=SPEED)
    """Tokens in one forward pass; null chooses for the device. A longer sequence runs alone. On a GPU the choice is the
    largest power of two from 512 to 16,384 that keeps the estimate of memory within 75%. On a CPU it is 1,664 plus the
    start that all prompts share, or as few as 256 to stay within 90%. Only a null is lowered when a pass runs out of
    memory."""
    device: Literal["auto", "cpu", "cuda", "mps"] = field(default="auto", metadata=SPEED)
    """Where the models run; `auto` takes a GPU if torch finds one. A named device that is missing is an error."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The number format that the models compute in. `auto` is `bf16` on a CUDA GPU that has it, `fp16` on one that does
    not, and `fp32` elsewhere."""
    sharding: Literal["auto", "ddp", "fsdp2"] = field(default="auto", metadata=SPEED)
    """On several processes, `ddp` gives each one whole models and `fsdp2` a share of them. `auto` follows Accelerate's
    config."""
    offload_frozen: bool | None = field(default=None, metadata=SPEED)
    """Keep the reference and reward models in CPU memory while they are not in use; null does so if training would not
    fit a GPU otherwise. In `rlhf eval` it moves reward models only."""


@dataclass
class OptimizationConfig(ComputeConfig):
    steps: PositiveCount | None = field(default=None, metadata=EXTENT)
    """Steps to train; null follows `train.budget`, or else `train.epochs`. A number here wins over the epochs."""
    budget: Seconds | None = field(default=None, metadata=EXTENT)
    """Finish within this time, with the last evaluation and the model. It counts all the commands that work on the run.
    Without `train.steps` the run goes on until then, and with it whichever comes first ends the run."""
    max_time: Seconds | None = field(default=None, metadata=BOOKKEEPING)
    """Stop with a checkpoint after this long. It counts from the start of the command, and covers a whole sweep or
    study."""
    lr: NonNegative | None = None
    """The learning rate; null is 2e-5 for `sft`, 1e-5 for `rm` and 1e-6 for `dpo`, and ten times that with LoRA."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """Whether the learning rate stays or decays after the warm-up."""
    warmup_steps: Count = 0
    """Optimiser steps over which the learning rate rises from 0."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """The decay rates of AdamW's two moments. A critic has the same."""
    eps: Positive = 1e-8
    """AdamW's epsilon. A critic has the same."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Positive | None = 1.0
    """Clip the gradient to this norm; null is off."""
    epochs: PositiveCount = 1
    """Passes over the data. The last batch is filled from the next pass."""
    optimizer: Literal["adamw", "adamw_8bit"] = field(default="adamw", metadata=FIXED)
    """AdamW with its state in 32 bits or in 8. `adamw_8bit` needs bitsandbytes, keeps the embeddings' state in 32 bits,
    and does not work with `fsdp2`."""
    activation_checkpointing: bool | None = field(default=None, metadata=SPEED)
    """Compute activations again in the backward pass, to save memory; null does so if the run would not fit a GPU
    otherwise, once it has run out of memory, or if Accelerate's config asks for it."""
    check_memory: bool = field(default=True, metadata=BOOKKEEPING)
    """Check before training that the run will fit. False starts it whatever the estimate says, and lifts the limit
    on a step's completions."""

    @property
    def ends_by_time_alone(self) -> bool:
        return self.budget is not None and self.steps is None


@dataclass
class PolicyUpdateConfig(OptimizationConfig):
    steps: PositiveCount | None = None
    """Steps to train, each on a newly sampled batch; null follows `train.budget`, or else is one pass over the
    data."""
    lr: NonNegative | None = None
    """The learning rate. null is 3e-6 for a model whose hidden size is at most 1,024, as up to about 0.6B weights, and
    1e-6 for a wider one. With LoRA it is ten times that."""
    epochs: PositiveCount = 1
    """Passes over each step's completions."""
    minibatches: PositiveCount = 1
    """Optimiser steps in each pass over a step's completions. A minibatch holds whole groups, so this is at most
    `rollout.prompts_per_step`."""


@dataclass
class SupervisedUpdateConfig(OptimizationConfig):
    batch_size: PositiveCount = 32
    """Rows or pairs in a step, over all processes. If the data has fewer, each step takes them all."""
