"""The keys for what a run records: `run`, `checkpoint`, `log` and `eval`."""

from dataclasses import dataclass, field
from typing import Literal

from rlhf.config.schema.fields import Count, NonNegative, PositiveCount


@dataclass
class RunConfig:
    dir: str | None = None
    """The folder to write to; null is a new one under `runs/`. For a sweep or a study, it holds all the runs. For `rlhf
    eval`, it must be new or empty."""


@dataclass
class CheckpointConfig:
    every: Count = 100
    """Steps between checkpoints. 0 is off, and then the last and the best step get none either."""
    minutes: NonNegative = 30.0
    """Minutes between checkpoints; 0 is off."""
    keep: PositiveCount = 2
    """How many of the latest checkpoints to keep, besides the best."""


@dataclass
class WandbConfig:
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """How to log to wandb; `auto` is online if you are logged in, and otherwise off. `auto` also follows
    `WANDB_MODE`, `wandb offline` and `wandb disabled`."""
    project: str | None = None
    """The wandb project; null is `WANDB_PROJECT`, or else `rlhf`. `WANDB_ENTITY` picks the team."""
    name: str | None = None
    """The run's name in wandb; null is `WANDB_NAME`, or else its folder's name."""
    group: str | None = None
    """Groups runs together in wandb; null is `WANDB_RUN_GROUP`. Without either, the runs of a sweep or a study share
    their common folder's name."""
    samples: bool = False
    """Also upload prompts and completions, and the settings that hold text, such as the system prompt."""


@dataclass
class LogConfig:
    wandb: WandbConfig = field(default_factory=WandbConfig)
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, to the run's `tensorboard/`. It needs the extra `tensorboard`."""
    mlflow: bool = False
    """Also log the settings and the metrics to MLflow. It needs the extra `mlflow`, and follows `MLFLOW_TRACKING_URI`
    and `MLFLOW_EXPERIMENT_NAME`."""


@dataclass
class RolloutLogConfig(LogConfig):
    tokens: bool = False
    """Add each token's id, log-probabilities and advantage to the completions on disk."""


@dataclass
class HeldOutConfig:
    every: Count = 50
    """Steps between evaluations. There is also one before the first step and one after the last; 0 leaves only
    those."""
    max_prompts: PositiveCount | None = 256
    """The most held-out prompts, rows or pairs to evaluate on; null is all."""


@dataclass
class SampledEvalConfig(HeldOutConfig):
    temperature: NonNegative | None = None
    """The temperature of evaluations; null is `rollout.temperature`, and 0 is greedy."""
    samples: PositiveCount = 1
    """Completions for each held-out prompt."""


@dataclass
class MeasureConfig:
    temperature: NonNegative | None = None
    """The sampling temperature; null is `rollout.temperature`. 0 is greedy, and takes one sample."""
    samples: PositiveCount = 1
    """Completions for each prompt."""
    max_prompts: PositiveCount | None = None
    """The most prompts to take; null is all."""
    pass_score: float = 1.0
    """The score from which a completion passes, for pass@k."""
