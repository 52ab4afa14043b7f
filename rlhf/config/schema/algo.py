"""The `algo` and `dpo` keys."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Interval

from rlhf.config.schema.data import DemonstrationsConfig, Sources
from rlhf.config.schema.fields import (
    LATE_PATH,
    PUBLIC,
    Count,
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    check_code_path,
)
from rlhf.config.schema.keys import suggest
from rlhf.errors import UserError
from rlhf.types import Record

ESTIMATORS_DIR = Path(__file__).parents[2] / "algo" / "estimators"  # Listed, not imported: they need torch.
DPPO_DELTAS = {"tv": 0.15, "kl": 0.05}
ZeroOrOne = Annotated[int, Interval(ge=0, le=1)]


@dataclass
class EstimatorConfig:
    name: str = field(default="grpo", metadata=PUBLIC)
    """The built-in estimator, which turns scores into advantages. It is `ppo`, `rloo`, `grpo`, `reinforce_pp`,
    `maxrl` or `gdpo`. Choose it through `algo=`, which also sets the two `needs` keys."""
    path: str | None = field(default=None, metadata=PUBLIC | LATE_PATH)
    """Your own estimator, as `file.py:name`. It replaces the named one."""
    needs_critic: bool = False
    """Load and train a critic, and pass its values to the estimator. `algo=ppo` sets it."""
    needs_groups: bool = True
    """The estimator compares the completions of one prompt. A group size of 1 is then refused, and a group's only
    scored member counts as unscored. It is false for `ppo` and `reinforce_pp`."""
    gamma: Fraction = 1.0
    """The discount for each token between an action and a later reward."""
    lam: Fraction = 1.0
    """The lambda of PPO's generalised advantage estimation. Near 1 it leans on the rewards, and near 0 on the
    critic. Below 1, an untrained critic favours short completions."""
    eps: NonNegative = 1e-8
    """Added to the standard deviation that `normalize` divides by, or to the mean that `maxrl` divides by."""
    std_correction: ZeroOrOne = 1
    """The variance of the scores divides by their count less this."""
    normalize: bool = True
    """Divide by the standard deviation of the scores, in `grpo` and `reinforce_pp`."""
    kwargs: Record = field(default_factory=dict)
    """Your own estimator's settings."""
    shift_negative: bool = True
    """In `maxrl`, raise a group that has negative scores until its lowest is 0. Otherwise a group whose mean is near 0
    drowns the others, and one whose mean is below 0 teaches nothing."""

    def check(self) -> None:
        if self.path is not None:
            check_code_path(self.path, "algo.estimator.path")
            return
        names = sorted(file.stem for file in ESTIMATORS_DIR.glob("[!_]*.py"))
        if self.name not in names:
            raise UserError(
                f"algo.estimator.name: there is no estimator {self.name!r}. {suggest(self.name, names)} "
                "One of your own goes in algo.estimator.path=file.py:function."
            )
        if self.name == "ppo" and not self.needs_critic:
            raise UserError(
                "algo.estimator.name=ppo needs a critic. Use algo=ppo, or algo.estimator.needs_critic=true."
            )


@dataclass
class KlConfig:
    coef: NonNegative = 0.01
    """The weight of the KL penalty, which keeps the policy near the starting model. At 0, no reference model is loaded.
    With `algo.kl.target` it is the starting value."""
    placement: Literal["token", "sequence", "loss", "none"] = "loss"
    """Where the penalty goes: into each token's reward, the completion's score, or the loss. `algo=` sets it, to `loss`
    for `grpo` and to `token` for `ppo`, `rloo` and `reinforce_pp`. With `none` the reference is run, for the metric and
    for your own loss or estimator, and nothing is charged."""
    estimator: Literal["k3", "k2", "k3_weighted"] = "k3"
    """The formula of the KL term under `algo.kl.placement=loss`. There is no `k1`, whose expected gradient as a loss is
    zero; `algo.kl.placement=token` puts that in the reward."""
    target: Positive | None = None
    """The KL per completion, in nats, that `algo.kl.coef` is steered to; null keeps the coefficient fixed. It needs a
    coefficient above 0."""
    horizon: PositiveCount = 10000
    """The larger this number of completions, the slower the coefficient moves under a target."""


@dataclass
class LossConfig:
    name: Literal["ppo", "cispo", "sapo", "dppo"] = field(default="ppo", metadata=PUBLIC)
    """The built-in loss, which turns advantages into a gradient. `ppo` is PPO's clipped loss."""
    path: str | None = field(default=None, metadata=PUBLIC | LATE_PATH)
    """Your own loss, as `file.py:name`. It replaces the named one."""
    needs_entropy: bool = False
    """Pass each token's entropy to your own loss."""
    mixes_rows: bool = False
    """Accept a loss of your own that takes a statistic over its micro-batch. The gradient then depends on
    `train.micro_batch_tokens` and on the number of processes."""
    kwargs: Record = field(default_factory=dict)
    """Your own loss's settings."""
    aggregation: Literal["token_mean", "sequence_mean", "constant"] = "token_mean"
    """How the tokens' losses are weighted. Under `token_mean` every token weighs the same, and under `sequence_mean`
    every completion. `constant` divides by completions times `rollout.max_new_tokens`."""
    ratio: Literal["token", "sequence_mean", "sequence_sum"] = "token"
    """What one importance ratio covers: a token or a whole completion. The ratio is the current probability over the
    one at sampling. A completion's is from the mean or the sum of its tokens' log-ratios."""
    clip_low: Fraction = 0.2
    """How far below 1 the ratio may go in the `ppo` loss."""
    clip_high: NonNegative = 0.2
    """How far above 1 the ratio may go in the `ppo` loss."""
    dual_clip: Annotated[float, Interval(gt=1)] | None = None
    """The ratio's cap in the `ppo` loss where the advantage is negative; null is none."""
    cispo_cap: Annotated[float, Interval(ge=1)] = 5.0
    """The largest ratio that weights a token in the `cispo` loss."""
    sapo_tau_positive: Positive = 1.0
    """How fast the `sapo` loss's gradient fades as the ratio leaves 1, where the advantage is positive."""
    sapo_tau_negative: Positive = 1.05
    """The same where the advantage is negative."""
    dppo_divergence: Literal["tv", "kl"] = "tv"
    """How the `dppo` loss measures the move of a token's probability: by the difference, or by the binary KL."""
    dppo_delta: Positive | None = None
    """The divergence past which the `dppo` loss stops pushing a token; null is 0.15 for `tv` and 0.05 for `kl`."""
    value_clip: Positive | None = 0.2
    """How far the critic's value of a token may move in one step; null is any distance."""
    entropy_coef: NonNegative = 0.0
    """The weight of the entropy bonus."""

    def resolve(self) -> None:
        check_code_path(self.path, "algo.loss.path")
        if self.dppo_delta is None and (self.name == "dppo" or self.path):
            self.dppo_delta = DPPO_DELTAS[self.dppo_divergence]


@dataclass
class CorrectionConfig:
    kind: Literal["auto", "none", "truncate", "mask"] = "auto"
    """How to correct for samples that the trainer's own weights did not draw. The policy's loss is weighted by the
    ratio of the trainer's probability to the sampler's. Outside the bounds, `truncate` takes the bound as the weight
    and `mask` takes 0. `auto` is `truncate` in 16 bits, on a CUDA GPU, and with `rollout.lag`, `rollout.engine=vllm` or
    `algo.recompute_logprobs`. Otherwise it is `none`."""
    level: Literal["token", "sequence"] = "token"
    """Whether each token has its own ratio, or shares the product of its completion's ratios."""
    low: NonNegative | None = None
    """The ratio's lower bound; null is none."""
    high: Positive | None = 2.0
    """The ratio's upper bound; null is none."""

    def check(self) -> None:
        if self.low is not None and self.high is not None and self.low > self.high:
            raise UserError(
                f"algo.correction.low={self.low} is above algo.correction.high={self.high}. Both bound a ratio that "
                "is 1 where sampler and trainer agree, as in algo.correction.low=0.5 algo.correction.high=5."
            )

    def in_effect(self, sampler_may_differ: bool) -> "CorrectionConfig | None":
        """These settings with `auto` decided, or None for no correction."""
        if self.kind == "auto":
            return replace(self, kind="truncate") if sampler_may_differ else None
        return None if self.kind == "none" else self


@dataclass
class DistillConfig:
    coef: NonNegative = 0.0
    """The weight of the teacher beside the rewards. At 0 no teacher is loaded, and `algo=distill` sets 1."""
    form: Literal["sampled", "vocabulary"] = "sampled"
    """What the teacher is asked about: the sampled token, which adds to that token's advantage, or the whole
    vocabulary, which adds a divergence to the loss."""
    beta: Fraction = 1.0
    """The divergence of the `vocabulary` form. 1 is the KL from student to teacher, 0 the KL from teacher to student,
    and between them lies the generalised Jensen-Shannon divergence."""


@dataclass
class SftTermConfig:
    data: Sources | None = field(default=None, metadata=PUBLIC)
    """Answers to imitate beside the rewards, in any form that `rlhf sft` reads. Each update then also minimises the
    mean negative log-probability of their tokens."""
    coef: NonNegative = 0.1
    """The weight of that term. At 0 its data is not read."""
    batch_size: PositiveCount | None = None
    """Its rows in a step, over all processes; null is `rollout.prompts_per_step`. They are dealt out to the step's
    minibatches, in each of its epochs."""
    options: DemonstrationsConfig | None = None
    """How to read its rows: the `data` keys of `rlhf sft`, as in `algo.sft.options.max_tokens=512`. The run's own
    `data` keys do not apply to them."""

    @property
    def is_on(self) -> bool:
        return bool(self.data and self.coef)

    @property
    def reading(self) -> DemonstrationsConfig:
        """The `data` keys with which `rlhf sft` would read the same rows."""
        return replace(self.options or DemonstrationsConfig(), train=self.data)

    def check(self) -> None:
        for name in ("train", "eval", "eval_split", "holdout"):
            if self.options and getattr(self.options, name):
                raise UserError(
                    f"algo.sft.options.{name} would not be read. The term's rows come from algo.sft.data, and all of "
                    "them are trained on."
                )


@dataclass
class WarmStartConfig:
    steps: Count = 0
    """How many of the run's first steps are supervised, on the starting model's own answers as
    `algo.warm_start.repair` rewrites them. The model after them is evaluated, and its checkpoint is kept."""
    repair: str | None = field(default=None, metadata=PUBLIC | LATE_PATH)
    """A function `repair(draft, columns)`, as `file.py:name`. It returns the answer to imitate, or None to skip the
    prompt."""
    draft_column: str | None = None
    """A column whose text the drafts answer, in place of the prompt's last message; null is the prompt itself. Rows
    with the same text share a draft."""
    batch_size: PositiveCount = 16
    """Prompts in each of these steps, over all processes."""
    lr: NonNegative | None = None
    """Their first learning rate, which falls evenly towards 0; null is `train.lr`."""
    kept_weight: Fraction = 0.2
    """The weight of a token that the repair kept from the draft, where one that it changed has 1."""

    def check(self) -> None:
        check_code_path(self.repair, "algo.warm_start.repair")
        if self.steps and not self.repair:
            raise UserError("algo.warm_start.steps needs a function in algo.warm_start.repair=file.py:name.")


@dataclass
class AlgoConfig:
    name: str = field(default="grpo", metadata=PUBLIC)
    """The estimator or recipe, a preset of these keys. `algo=ppo` is short for `algo.name=ppo`."""
    estimator: EstimatorConfig = field(default_factory=EstimatorConfig)
    kl: KlConfig = field(default_factory=KlConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    whiten: bool = False
    """Standardise the advantages across all of the batch's tokens. `algo=ppo` sets it."""
    whiten_std_correction: ZeroOrOne = 1
    """Whitening's variance divides by the count less this."""
    recompute_logprobs: bool = False
    """Take the old log-probabilities from the trainer instead of the sampler. It costs a forward pass, and corrects for
    the difference between their rounding. Any `algo.correction` does this too."""
    correction: CorrectionConfig = field(default_factory=CorrectionConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    sft: SftTermConfig = field(default_factory=SftTermConfig)
    warm_start: WarmStartConfig = field(default_factory=WarmStartConfig)

    def resolve(self) -> None:
        self.loss.resolve()
        self.estimator.check()
        self.correction.check()
        self.sft.check()
        self.warm_start.check()
        if self.kl.target is not None and self.kl.coef == 0:
            raise UserError(
                "algo.kl.target adapts algo.kl.coef by multiplying it, so it would stay 0. "
                "Give algo.kl.coef a starting value such as 0.01, or set algo.kl.target=null."
            )


@dataclass
class DpoLossConfig:
    loss: Literal["sigmoid", "robust", "ipo", "kto"] = "sigmoid"
    """The loss; `sigmoid` is DPO's own. `kto` also reads single answers with a label, and the others need pairs."""
    beta: Positive = 0.1
    """Higher keeps the model nearer to the one that it started as."""
    label_smoothing: Annotated[float, Interval(ge=0, lt=0.5)] = 0.0
    """The share of pairs whose label is taken to be wrong, for `sigmoid` and `robust`."""
    length_normalize: bool | None = None
    """Divide an answer's log-ratio by its number of tokens; null is true for `ipo` only. `kto` does not take it."""
    sft_coef: NonNegative = 0.0
    """Adds this times the mean negative log-probability of the chosen or desirable answers' tokens."""
    desirable_weight: NonNegative = 1.0
    """The weight of a desirable answer's loss, for `kto`."""
    undesirable_weight: NonNegative = 1.0
    """The weight of an undesirable answer's loss, for `kto`."""

    @property
    def is_per_token(self) -> bool:
        return self.loss == "ipo" if self.length_normalize is None else self.length_normalize
