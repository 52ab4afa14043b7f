"""Every config key, with its type and its default without a task. docs/configuration.md explains them."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from rlhf.config.data import DataConfig
from rlhf.config.fields import BelowOne, Count, Fraction, NonNegative, Positive, PositiveCount, Range, Seconds
from rlhf.config.rewards import RewardSource, ScoreConfig


@dataclass
class LoraConfig:
    rank: Count = 0
    alpha: Positive | None = None
    targets: list[str] | None = None
    dropout: BelowOne = 0.0


@dataclass
class ModelConfig:
    name: str = ""
    revision: str | None = None
    trust_remote_code: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    lora: LoraConfig = field(default_factory=LoraConfig)
    fast_path: bool = True
    compile: bool | None = None


@dataclass
class CriticConfig:
    name: str | None = None
    lr: NonNegative = 1e-5
    warmup_steps: Count = 0


@dataclass
class SamplingConfig:
    max_new_tokens: PositiveCount = 512
    top_p: Annotated[float, Range(above=0, at_most=1)] = 1.0
    top_k: Count | None = None
    min_p: Fraction = 0.0
    stop: list[str] = field(default_factory=list)
    stop_ids: list[Count] = field(default_factory=list)
    cache_tokens: PositiveCount | None = None
    cuda_graphs: bool = True


@dataclass
class RolloutConfig(SamplingConfig):
    prompts_per_step: PositiveCount = 32
    group_size: PositiveCount = 8
    temperature: Positive = 1.0
    max_refills: Count = 0


@dataclass
class EstimatorConfig:
    name: str = "grpo"
    path: str | None = None
    needs_critic: bool = False
    needs_groups: bool = True
    gamma: Fraction = 1.0
    lam: Fraction = 0.95
    eps: NonNegative = 1e-8
    std_correction: Literal[0, 1] = 1
    normalize: bool = True
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class KlConfig:
    coef: NonNegative = 0.01
    placement: Literal["token", "sequence", "loss"] = "loss"
    estimator: Literal["k3", "k2", "k3_weighted"] = "k3"
    target: Positive | None = None
    horizon: PositiveCount = 10000


@dataclass
class LossConfig:
    aggregation: Literal["token_mean", "sequence_mean", "constant"] = "token_mean"
    ratio: Literal["token", "sequence_mean", "sequence_sum"] = "token"
    clip_low: Fraction = 0.2
    clip_high: NonNegative = 0.2
    dual_clip: Annotated[float, Range(above=1)] | None = None
    value_clip: Positive | None = 0.2
    entropy_coef: NonNegative = 0.0


@dataclass
class AlgoConfig:
    name: str = "grpo"
    estimator: EstimatorConfig = field(default_factory=EstimatorConfig)
    kl: KlConfig = field(default_factory=KlConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    whiten: bool = False
    whiten_std_correction: Literal[0, 1] = 1
    recompute_logprobs: bool = False


@dataclass
class ComputeConfig:
    micro_batch_tokens: PositiveCount | None = None
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    sharding: Literal["auto", "ddp", "fsdp2"] = "auto"
    offload_frozen: bool = False


@dataclass
class OptimizationConfig(ComputeConfig):
    steps: PositiveCount | None = None
    max_time: Seconds | None = None
    lr: NonNegative | None = None  # Filled in when the config is resolved: it depends on the command and on LoRA.
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Count = 0
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive | None = 1.0
    epochs: PositiveCount = 1
    optimizer: Literal["adamw", "adamw_8bit"] = "adamw"
    activation_checkpointing: bool = False
    check_memory: bool = True


@dataclass
class PolicyUpdateConfig(OptimizationConfig):
    minibatches: PositiveCount = 1


@dataclass
class SupervisedUpdateConfig(OptimizationConfig):
    batch_size: PositiveCount = 32


@dataclass
class HeldOutConfig:
    every: Count = 50
    max_prompts: PositiveCount | None = 256


@dataclass
class SampledEvalConfig(HeldOutConfig):
    temperature: NonNegative | None = None
    samples: PositiveCount = 1


@dataclass
class CheckpointConfig:
    every: Count = 100
    minutes: NonNegative = 30.0
    keep: PositiveCount = 2


@dataclass
class WandbConfig:
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str = "rlhf"
    name: str | None = None
    group: str | None = None


@dataclass
class LogConfig:
    wandb: WandbConfig = field(default_factory=WandbConfig)


@dataclass
class RolloutLogConfig(LogConfig):
    tokens: bool = False


@dataclass
class RunConfig:
    dir: str | None = None


@dataclass
class StageConfig:
    """What the three kinds of training run have in common."""

    seed: Count = 0
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    train: OptimizationConfig = field(default_factory=OptimizationConfig)
    eval: HeldOutConfig = field(default_factory=HeldOutConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)


@dataclass
class TrainConfig(StageConfig):
    """`rlhf train`."""

    task: str | None = None
    data: DataConfig = field(default_factory=DataConfig)
    reward: dict[str, RewardSource] = field(default_factory=dict)
    score: ScoreConfig = field(default_factory=ScoreConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    algo: AlgoConfig = field(default_factory=AlgoConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    train: PolicyUpdateConfig = field(default_factory=PolicyUpdateConfig)
    eval: SampledEvalConfig = field(default_factory=SampledEvalConfig)
    log: RolloutLogConfig = field(default_factory=RolloutLogConfig)
