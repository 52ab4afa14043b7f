"""The configs of the commands that train: `train`, `sft`, `rm` and `dpo`."""

from dataclasses import dataclass, field

from rlhf.config.schema.algo import AlgoConfig, CorrectionConfig, DpoLossConfig
from rlhf.config.schema.data import (
    DataConfig,
    DemonstrationsConfig,
    LabelledDataConfig,
    PairsConfig,
    PreferencesConfig,
)
from rlhf.config.schema.env import EnvConfig
from rlhf.config.schema.fields import Count
from rlhf.config.schema.model import CriticConfig, ModelConfig, TeacherConfig
from rlhf.config.schema.rewards import RewardSource, ScoreConfig
from rlhf.config.schema.rollout import RolloutConfig
from rlhf.config.schema.run import (
    CheckpointConfig,
    HeldOutConfig,
    LogConfig,
    RolloutLogConfig,
    RunConfig,
    SampledEvalConfig,
)
from rlhf.config.schema.train import OptimizationConfig, PolicyUpdateConfig, SupervisedUpdateConfig
from rlhf.errors import UserError

LORA_LR_FACTOR = 10


@dataclass
class StageConfig:
    """The keys that `rlhf train`, `sft`, `rm` and `dpo` have in common."""

    seed: Count = 0
    """Decides the order of the data, the samples and any new weights."""
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    train: OptimizationConfig = field(default_factory=OptimizationConfig)
    eval: HeldOutConfig = field(default_factory=HeldOutConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)

    is_resumed = False  # Not a key. `rlhf resume` starts from the stored config, so what differs from that is meant.

    @classmethod
    def default_lr(cls, has_lora: bool) -> float:
        """What a `train.lr` of null stands for."""
        return 1e-5 if has_lora else 1e-6


@dataclass
class TrainConfig(StageConfig):
    """The keys of `rlhf train` and `rlhf check`."""

    task: str | None = None
    """A ready-made model, data and reward, with settings that suit them. With no task, `data.train` or environment,
    `rlhf train` runs `task=sentiment`."""
    data: DataConfig = field(default_factory=DataConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
    reward: dict[str, RewardSource] = field(default_factory=dict)
    """The reward sources, by name. A completion's score is their weighted sum. Required, unless an environment gives
    rewards or the run follows a teacher."""
    score: ScoreConfig = field(default_factory=ScoreConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    algo: AlgoConfig = field(default_factory=AlgoConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    train: PolicyUpdateConfig = field(default_factory=PolicyUpdateConfig)
    eval: SampledEvalConfig = field(default_factory=SampledEvalConfig)
    log: RolloutLogConfig = field(default_factory=RolloutLogConfig)

    @property
    def only_follows_teacher(self) -> bool:
        """There is a teacher, and no reward has a weight."""
        env_pays = self.env.has_class and "env" not in self.reward  # That source is added later, with a weight of 1.
        return self.algo.distill.coef > 0 and not env_pays and not any(one.weight for one in self.reward.values())

    def correction(self, is_exact: bool) -> CorrectionConfig | None:
        """What `algo.correction` comes to in this run. `is_exact` says that it multiplies in true float32."""
        may_differ = self.rollout.lag > 0 or self.rollout.engine == "vllm" or self.algo.recompute_logprobs
        return self.algo.correction.in_effect(may_differ or not is_exact)


@dataclass
class SupervisedConfig(StageConfig):
    data: LabelledDataConfig = field(default_factory=LabelledDataConfig)
    train: SupervisedUpdateConfig = field(default_factory=SupervisedUpdateConfig)

    full_lr = 1e-6  # Not a key.

    @classmethod
    def default_lr(cls, has_lora: bool) -> float:
        return cls.full_lr * LORA_LR_FACTOR if has_lora else cls.full_lr

    def _resolve(self, rows: str) -> None:
        if not self.data.train:
            raise UserError(f"data.train is required: a file, a folder or a hub id with {rows}.")


@dataclass
class SftConfig(SupervisedConfig):
    """`rlhf sft`."""

    data: DemonstrationsConfig = field(default_factory=DemonstrationsConfig)

    full_lr = 2e-5

    def resolve(self) -> None:
        self._resolve("prompts and completions, or conversations")
        if self.data.messages_column and (self.data.prompt_column or self.data.completion_column):
            raise UserError(
                "data.messages_column names whole conversations, so data.prompt_column and data.completion_column "
                "would not be read. Set one or the other."
            )


@dataclass
class RmConfig(SupervisedConfig):
    """`rlhf rm`."""

    data: PairsConfig = field(default_factory=PairsConfig)

    full_lr = 1e-5

    def resolve(self) -> None:
        self._resolve("chosen and rejected answers")


@dataclass
class DpoConfig(SupervisedConfig):
    """`rlhf dpo`."""

    data: PreferencesConfig = field(default_factory=PreferencesConfig)
    dpo: DpoLossConfig = field(default_factory=DpoLossConfig)

    def resolve(self) -> None:
        self._resolve("chosen and rejected answers")
        data = self.data
        names_labelled_rows = data.completion_column or data.label_column
        if names_labelled_rows and self.dpo.loss != "kto":
            raise UserError("data.completion_column and data.label_column are for single answers. Add dpo.loss=kto.")
        if names_labelled_rows and (data.chosen_column or data.rejected_column):
            raise UserError(
                "data.chosen_column and data.rejected_column name pairs, and data.completion_column and "
                "data.label_column single answers. Set one kind or the other."
            )
