"""The keys of the commands that sample from a model and do not train it: `eval`, `generate` and `chat`."""

from dataclasses import dataclass, field

from rlhf.config.data import DataConfig
from rlhf.config.env import EnvConfig
from rlhf.config.fields import Count, NonNegative
from rlhf.config.rewards import RewardSource, ScoreConfig
from rlhf.config.schema import ComputeConfig, ModelConfig, SamplingConfig
from rlhf.errors import UserError


@dataclass
class InferenceRolloutConfig(SamplingConfig):
    temperature: NonNegative = 1.0
    """The sampling temperature; 0 is greedy. A run of `rlhf train` brings its own."""


@dataclass
class InferenceConfig:
    """Its groups are named as `train`'s are, so that a task's or a run's settings carry over."""

    task: str | None = None
    """A ready-made model, data and reward. It replaces the settings that a run would bring."""
    seed: Count = 0
    """Decides the samples."""
    model: ModelConfig = field(default_factory=ModelConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
    rollout: InferenceRolloutConfig = field(default_factory=InferenceRolloutConfig)
    train: ComputeConfig = field(default_factory=ComputeConfig)

    def resolve(self) -> None:
        if "" in self.rollout.stop:
            raise UserError("rollout.stop holds an empty string, which would end every completion. For none, write [].")


@dataclass
class ScoredInferenceConfig(InferenceConfig):
    data: DataConfig = field(default_factory=DataConfig)
    reward: dict[str, RewardSource] = field(default_factory=dict)
    """The reward sources, by name. A completion's score is their weighted sum. Required, unless an environment gives
    rewards."""
    score: ScoreConfig = field(default_factory=ScoreConfig)

    @property
    def needs_reward(self) -> bool:
        return True
