"""The configs of the commands that train: `train`, `sft`, `rm` and `dpo`."""

from dataclasses import dataclass, field

from rlhf.config.schema import limits
from rlhf.config.schema.algo import AlgoConfig, CorrectionConfig, DpoLossConfig
from rlhf.config.schema.curriculum import CurriculumConfig
from rlhf.config.schema.data import DataConfig, DemonstrationsConfig, LabelledDataConfig, PairsConfig, PreferencesConfig
from rlhf.config.schema.env import EnvConfig
from rlhf.config.schema.fields import BOOKKEEPING, EXTENT, INHERITED, MEASURE, PUBLIC, SAMPLES, SCALE, Count
from rlhf.config.schema.model import CriticConfig, ModelConfig, TeacherConfig
from rlhf.config.schema.rewards import RewardSource, ScoreConfig, resolve_rewards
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

    seed: Count = field(default=0, metadata=SAMPLES)
    """Decides the order of the data, the samples and any new weights."""
    run: RunConfig = field(default_factory=RunConfig, metadata=BOOKKEEPING)
    model: ModelConfig = field(default_factory=ModelConfig, metadata=SAMPLES | SCALE)
    train: OptimizationConfig = field(default_factory=OptimizationConfig)
    eval: HeldOutConfig = field(default_factory=HeldOutConfig, metadata=EXTENT | MEASURE)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig, metadata=BOOKKEEPING)
    log: LogConfig = field(default_factory=LogConfig, metadata=BOOKKEEPING)

    lr_follows_model = False  # Not a key. If true, a null `train.lr` stays null until the model's size is read.
    is_resumed = False  # Not a key. `rlhf resume` starts from the stored config, so what differs from that is meant.

    @classmethod
    def default_lr(cls, has_lora: bool) -> float:
        """What a `train.lr` of null stands for. Where it follows the model, this is a large one's."""
        return 1e-5 if has_lora else 1e-6

    def resolve(self) -> None:
        """Fills in the defaults that depend on other keys, and refuses keys that do not fit together."""
        model, train = self.model, self.train
        if train.lr is None and not self.lr_follows_model:
            train.lr = self.default_lr(has_lora=model.lora.rank > 0)
        limits.require_at_most("model.lora.rank", model.lora.rank, limits.MAX_LORA_RANK)
        self.log.check()
        if model.quantize and not model.lora.rank:
            raise UserError("model.quantize is for a frozen base, so it needs LoRA. Add model.lora.rank=16.")
        if train.optimizer == "adamw_8bit" and train.sharding == "fsdp2":
            raise UserError(
                "train.optimizer=adamw_8bit cannot update sharded weights. Use adamw, or train.sharding=ddp."
            )


@dataclass
class TrainConfig(StageConfig):
    """The keys of `rlhf train` and `rlhf check`."""

    task: str | None = field(default=None, metadata=PUBLIC)
    """A ready-made model, data and reward, with settings that suit them. With no task, `data.train` or environment,
    `rlhf train` runs `task=sentiment`."""
    data: DataConfig = field(default_factory=DataConfig, metadata=INHERITED | SAMPLES | SCALE)
    env: EnvConfig = field(default_factory=EnvConfig, metadata=INHERITED | SAMPLES | SCALE)
    reward: dict[str, RewardSource] = field(default_factory=dict, metadata=INHERITED | SAMPLES | SCALE)
    """The reward sources, by name. A completion's score is their weighted sum. Required, unless an environment gives
    rewards or the run follows a teacher."""
    score: ScoreConfig = field(default_factory=ScoreConfig, metadata=INHERITED | SAMPLES | SCALE)
    rollout: RolloutConfig = field(default_factory=RolloutConfig, metadata=INHERITED | SAMPLES)
    curriculum: CurriculumConfig = field(default_factory=CurriculumConfig, metadata=SAMPLES)
    algo: AlgoConfig = field(default_factory=AlgoConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    train: PolicyUpdateConfig = field(default_factory=PolicyUpdateConfig)
    eval: SampledEvalConfig = field(default_factory=SampledEvalConfig)
    log: RolloutLogConfig = field(default_factory=RolloutLogConfig)

    lr_follows_model = True

    @property
    def sft_rows_per_step(self) -> int:
        return self.algo.sft.batch_size or self.rollout.prompts_per_step

    @property
    def max_hint_tokens(self) -> int:
        return self.rollout.max_new_tokens if self.curriculum.hint_column or self.curriculum.path else 0

    @property
    def only_follows_teacher(self) -> bool:
        """There is a teacher, and no reward has a weight."""
        env_pays = self.env.has_class and "env" not in self.reward  # That source is added later, with a weight of 1.
        return self.algo.distill.coef > 0 and not env_pays and not any(one.weight for one in self.reward.values())

    @property
    def eval_rollout(self) -> RolloutConfig:
        """`rollout`, as evaluations sample."""
        return self.eval.sampling(self.rollout)

    def correction(self, is_exact: bool) -> CorrectionConfig | None:
        """What `algo.correction` comes to in this run. `is_exact` says that it multiplies in true float32."""
        may_differ = self.rollout.lag > 0 or self.rollout.engine == "vllm" or self.algo.recompute_logprobs
        return self.algo.correction.in_effect(may_differ or not is_exact)

    def resolve(self) -> None:
        if self.algo.distill.coef and not self.teacher.name:
            raise UserError("teacher.name is required for distillation: a hub id or a folder, such as a run's model/.")
        if self.model.lora.dropout:
            raise UserError(
                "model.lora.dropout is for `rlhf sft`, `rm` and `dpo`. In `rlhf train` it would make the trained "
                "policy differ from the one that sampled, and so distort the ratio. Set model.lora.dropout=0."
            )
        self.algo.resolve()
        self._check_step()
        super().resolve()
        self.data.check()
        self.env.check()
        self.curriculum.check(self.env)
        self.eval.check(self.rollout)
        resolve_rewards(self.reward, self.score, self.env)

    def _check_step(self) -> None:
        rollout, train, estimator = self.rollout, self.train, self.algo.estimator
        if rollout.group_size == 1 and estimator.needs_groups and not self.only_follows_teacher:
            other = "algo.estimator.needs_groups=false" if estimator.path else "algo=ppo or algo=reinforce_pp"
            raise UserError(
                f"algo={self.algo.name} compares the completions of one prompt, so rollout.group_size must be at "
                f"least 2. For groups of one, use {other}."
            )
        limits.require_at_most("train.epochs", train.epochs, limits.MAX_STEP_EPOCHS)
        rollout.check()
        if train.check_memory:
            rollout.check_step_size()
        if self.algo.warm_start.steps and (self.env.is_set or rollout.processes):
            raise UserError(
                "algo.warm_start samples single answers in the training processes, so it goes with neither an "
                "environment nor rollout.processes. Set algo.warm_start.steps=0, and start from such a run's model."
            )
        if train.minibatches > rollout.prompts_per_step:
            raise UserError(
                f"train.minibatches={train.minibatches} is more than rollout.prompts_per_step="
                f"{rollout.prompts_per_step}, and a minibatch holds whole groups. Lower the first or raise the second."
            )


@dataclass
class SupervisedConfig(StageConfig):
    data: LabelledDataConfig = field(default_factory=LabelledDataConfig)
    train: SupervisedUpdateConfig = field(default_factory=SupervisedUpdateConfig)

    # These are not keys.
    full_lr = 1e-6
    row_contents = "chosen and rejected answers"

    @classmethod
    def default_lr(cls, has_lora: bool) -> float:
        return cls.full_lr * LORA_LR_FACTOR if has_lora else cls.full_lr

    def resolve(self) -> None:
        if not self.data.train:
            raise UserError(f"data.train is required: a file, a folder or a hub id with {self.row_contents}.")
        super().resolve()
        self.data.check()


@dataclass
class SftConfig(SupervisedConfig):
    """`rlhf sft`."""

    data: DemonstrationsConfig = field(default_factory=DemonstrationsConfig)

    full_lr = 2e-5
    row_contents = "prompts and completions, or conversations"

    def resolve(self) -> None:
        super().resolve()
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


@dataclass
class DpoConfig(SupervisedConfig):
    """`rlhf dpo`."""

    data: PreferencesConfig = field(default_factory=PreferencesConfig)
    dpo: DpoLossConfig = field(default_factory=DpoLossConfig, metadata=SCALE)

    def resolve(self) -> None:
        super().resolve()
        data = self.data
        names_labelled_rows = data.completion_column or data.label_column
        if names_labelled_rows and self.dpo.loss != "kto":
            raise UserError("data.completion_column and data.label_column are for single answers. Add dpo.loss=kto.")
        if names_labelled_rows and (data.chosen_column or data.rejected_column):
            raise UserError(
                "data.chosen_column and data.rejected_column name pairs, and data.completion_column and "
                "data.label_column single answers. Set one kind or the other."
            )


STAGE_CONFIGS: dict[str, type[StageConfig]] = {"train": TrainConfig, "sft": SftConfig, "rm": RmConfig, "dpo": DpoConfig}
"""By the command that made a run."""
