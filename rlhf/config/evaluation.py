"""The keys of `rlhf eval`. The text beneath a field is its entry in `--help` and docs/keys.md."""

from dataclasses import dataclass, field

from rlhf.config.data import DataConfig
from rlhf.config.env import EnvConfig
from rlhf.config.fields import Count, NonNegative, PositiveCount
from rlhf.config.rewards import RewardSource, ScoreConfig
from rlhf.config.schema import ComputeConfig, ModelConfig, RunConfig, SamplingConfig
from rlhf.errors import UserError


@dataclass
class EvalRolloutConfig(SamplingConfig):
    temperature: NonNegative = 1.0
    """The temperature that `eval.temperature` falls back on. A run of `rlhf train` brings its own."""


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


@dataclass
class EvalConfig:
    """`rlhf eval`. Its groups are named as `train`'s are, so that a task's or a run's settings carry over."""

    task: str | None = None
    """A ready-made model, data and reward. It replaces the settings that a run would bring."""
    seed: Count = 0
    """Decides the samples."""
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    against: str | None = None
    """A second model to compare with, on the same prompts and random numbers."""
    data: DataConfig = field(default_factory=DataConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
    reward: dict[str, RewardSource] = field(default_factory=dict)
    """The reward sources, by name. A completion's score is their weighted sum. Required, unless an environment gives
    rewards."""
    score: ScoreConfig = field(default_factory=ScoreConfig)
    rollout: EvalRolloutConfig = field(default_factory=EvalRolloutConfig)
    eval: MeasureConfig = field(default_factory=MeasureConfig)
    train: ComputeConfig = field(default_factory=ComputeConfig)

    def resolve(self) -> None:
        if not (self.data.eval or self.data.train or self.env.has_class):
            raise UserError("data.eval is required: a file, a folder or a hub id with the prompts. Or name a task.")
        if "" in self.rollout.stop:
            raise UserError("rollout.stop holds an empty string, which would end every completion. For none, write [].")
        if self.data.eval:  # A run's training data need not be at hand.
            self.data.train = self.data.holdout = self.data.weights = None
        if self.eval.temperature is None:
            self.eval.temperature = self.rollout.temperature
        if self.eval.temperature == 0:  # Greedy answers to one prompt are all the same.
            self.eval.samples = 1
