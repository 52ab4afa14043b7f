"""The configs of the commands that only sample from a model: `eval`, `generate` and `chat`."""

from dataclasses import dataclass, field
from typing import Literal

from rlhf.config.schema import limits
from rlhf.config.schema.data import DataConfig, TypedPromptConfig
from rlhf.config.schema.env import EnvConfig
from rlhf.config.schema.fields import Count, PositiveCount
from rlhf.config.schema.model import ModelConfig
from rlhf.config.schema.rewards import RewardSource, ScoreConfig
from rlhf.config.schema.rollout import InferenceRolloutConfig
from rlhf.config.schema.run import MeasureConfig, RunConfig
from rlhf.config.schema.stages import TrainConfig
from rlhf.config.schema.train import ComputeConfig
from rlhf.errors import UserError

Keep = Literal["all", "best", "pairs"]

SAMPLES_TO_CHOOSE_FROM = 8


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


@dataclass
class EvalConfig(ScoredInferenceConfig):
    """`rlhf eval`."""

    run: RunConfig = field(default_factory=RunConfig)
    against: str | None = None
    """A second model to compare with, on the same prompts and random numbers."""
    eval: MeasureConfig = field(default_factory=MeasureConfig)

    def resolve(self) -> None:
        super().resolve()
        if not (self.data.held_out_sets or self.data.train or self.env.has_class):
            raise UserError("data.eval is required: a file, a folder or a hub id with the prompts. Or name a task.")
        if self.data.held_out_sets:
            self.data.holdout = None
        if self.eval.temperature is None:
            self.eval.temperature = self.rollout.temperature
        if self.eval.temperature == 0:  # Greedy answers to one prompt are all the same.
            self.eval.samples = 1


@dataclass
class OutputConfig:
    output: str = ""
    """The `.jsonl` file to write. Required. The same command goes on with a file that it did not finish."""
    keep: Keep = "all"
    """What to keep of a prompt's completions: each one, the best, or the best and the worst as a pair. `best` and
    `pairs` need a reward."""
    samples: PositiveCount | None = None
    """Completions for each prompt; null is 1 with `generate.keep=all`, and 8 otherwise."""
    min_score: float | None = None
    """Keep no completion that scores less; of a pair, this holds for the better one. It needs a reward."""
    max_prompts: PositiveCount | None = None
    """Take only the first prompts, up to this many; null is all. With an environment and no data, it is the number of
    tasks, and is required."""


@dataclass
class GenerateConfig(ScoredInferenceConfig):
    """`rlhf generate`."""

    reward: dict[str, RewardSource] = field(default_factory=dict)
    """The reward sources, by name. A completion's score is their weighted sum. Without any, nothing is scored."""
    generate: OutputConfig = field(default_factory=OutputConfig)

    @property
    def needs_reward(self) -> bool:
        return self.generate.keep != "all" or self.generate.min_score is not None

    def resolve(self) -> None:
        super().resolve()
        generate = self.generate
        if not generate.output.lower().endswith(".jsonl"):
            raise UserError("generate.output must name a .jsonl file to write, as in generate.output=answers.jsonl.")
        if not self.data.train:
            if not self.env.has_class:
                raise UserError("data.train is required: a file, a folder or a hub id with the prompts.")
            if not generate.max_prompts:
                raise UserError("generate.max_prompts is required, because without data there is no last prompt.")
        self.data.eval = self.data.eval_split = None  # A run's held-out data need not be at hand.
        if self.needs_reward and not self.reward and not self.env.has_class:
            key = "generate.min_score" if generate.keep == "all" else f"generate.keep={generate.keep}"
            raise UserError(f"{key} needs a reward, such as reward=math or reward.mine.path=file.py:function.")
        self._resolve_samples()

    def _resolve_samples(self) -> None:
        generate, is_greedy = self.generate, self.rollout.temperature == 0
        if generate.samples is None:
            generate.samples = 1 if generate.keep == "all" or is_greedy else SAMPLES_TO_CHOOSE_FROM
        limits.require_at_most("generate.samples", generate.samples, limits.MAX_EVAL_SAMPLES)
        if is_greedy and (generate.samples > 1 or generate.keep == "pairs"):
            raise UserError("At rollout.temperature=0 all completions of a prompt are the same. Raise it, or take one.")
        if generate.keep == "pairs" and generate.samples == 1:
            raise UserError("generate.keep=pairs takes two completions of a prompt. Set generate.samples to 2 or more.")


@dataclass
class GenerateOrTrainConfig(TrainConfig):
    """What the arguments of `generate` and `chat` may hold, so that the file of an experiment serves them too."""

    generate: OutputConfig = field(default_factory=OutputConfig)


@dataclass
class ChatConfig(InferenceConfig):
    """`rlhf chat`."""

    data: TypedPromptConfig = field(default_factory=TypedPromptConfig)
