"""The loop of reinforcement learning: prompts -> episodes -> score -> shape -> estimate -> replay buffer -> update."""

import logging
import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

from rlhf.algo import kl
from rlhf.algo.estimation import Estimator
from rlhf.analysis.warnings import Watchdog
from rlhf.config.schema import RolloutConfig, TrainConfig
from rlhf.data.prompts import PromptSet
from rlhf.rewards.combine import Rewards
from rlhf.rollout.collector import Collector, Rollout, sampling_settings
from rlhf.rollout.metrics import rollout_metrics
from rlhf.rollout.player import Player
from rlhf.rollout.prompts import Prompts
from rlhf.rollout.records import completion_records
from rlhf.rollout.refills import sample_with_refills
from rlhf.runtime.phases import Phases
from rlhf.runtime.runtime import Runtime
from rlhf.training.advantages import estimate, shape_rewards
from rlhf.training.batch import Batch
from rlhf.training.held_out import join_evaluations
from rlhf.training.metrics import experience_metrics, token_details
from rlhf.training.models import Models
from rlhf.training.replay_buffer import ReplayBuffer
from rlhf.training.updates import Updates
from rlhf.types import Metrics, Prompt, Record, RewardFunction, ScoredGroups

logger = logging.getLogger(__name__)


class PolicyTraining:
    """The objective of `rlhf train`. `step` comes first, because it is the part to read."""

    models: Models
    """The policy, which is the model being trained, with its sampler, the reference and the critic."""
    estimator: Estimator
    state: Record
    """The place in the data, and the KL coefficient."""

    def step(self, step: int, phases: Phases) -> tuple[Metrics, list[Record]]:
        algo, train, kl_coef = self.config.algo, self.config.train, self.state["kl_coef"]

        # Play a group of episodes for each prompt: one turn each, or many with an environment.
        # Scoring starts in the background.
        rollout = self._sample(step, phases)

        # Ask the reference model and the critic about each token, and then wait for the scores.
        with phases("forward"):
            batch = self.models.add_reference_and_values(Batch.of(rollout.groups))
        with phases("reward"):
            scored_groups = rollout.await_scores()

        # Take the KL penalty off the scores, and turn them into an advantage for each token.
        estimator_input = shape_rewards(batch, scored_groups, algo, kl_coef)
        experience, estimator_metrics = self.processes.on_each(
            lambda: estimate(self.estimator, batch, estimator_input, algo.estimator)
        )

        # Take an optimiser step on each minibatch. With `algo.whiten`, the buffer first normalises the advantages.
        buffer = ReplayBuffer(experience, algo)
        updates = Updates(self.models, buffer.experience, algo, kl_coef, self.config.rollout.max_new_tokens)
        with phases("update"):
            for rows in buffer.minibatches(train.epochs, train.minibatches, self.config.seed, step):
                if step > self.models.critic_warmup_steps:
                    updates.update_policy(rows)
                if self.models.critic:
                    updates.update_critic(rows)

        metrics = estimator_metrics | rollout_metrics(scored_groups) | rollout.metrics
        metrics |= experience_metrics(experience, is_stale=self.config.rollout.lag > 0)
        metrics |= {"kl/coef": kl_coef} | updates.metrics()
        metrics["speed/trained_tokens_per_second"] = updates.trained_tokens / phases.seconds["time/update"]
        if algo.kl.target and "kl/mean" in metrics:
            completions = len(batch.rows)
            self.state["kl_coef"] = kl.adapt(kl_coef, metrics["kl/mean"], algo.kl.target, completions, algo.kl.horizon)
        if self.processes.is_main:
            self.watchdog.observe(step, metrics)

        records = completion_records(scored_groups)
        if self.config.log.tokens:
            for record, details in zip(records, token_details(buffer.experience, self.tokenizer), strict=True):
                record |= details
        return metrics, records

    def __init__(
        self,
        config: TrainConfig,
        runtime: Runtime,
        stack: ExitStack,
        prompts: Prompts,
        player: Player,
        estimator: Estimator,
        functions: Mapping[str, RewardFunction] | None = None,
    ) -> None:
        """The rewards come before the models, because a mistake in them shows sooner."""
        self.config, self.estimator, self.processes = config, estimator, runtime.processes
        rollout = config.rollout
        self.tokenizer, self.prompts, self.held_out = prompts.tokenizer, prompts.training, prompts.data.eval
        self.has_held_out = self.held_out is not None
        self.total_steps = config.train.steps or math.ceil(len(self.prompts) / rollout.prompts_per_step)
        _point_out_surprises(rollout, len(self.prompts))

        rewards = Rewards(
            config.reward,
            config.score,
            max_new_tokens=rollout.max_new_tokens,
            total_steps=self.total_steps,
            columns=self.prompts.columns,
            tokenizer=self.tokenizer,
            runtime=runtime,
            functions=dict(functions or {}),
        )
        stack.enter_context(rewards)

        self.models = Models(config, runtime, prompts, self.total_steps)
        self.collector = Collector(self.models.sampler, player, rewards, runtime.processes, config.seed)
        self.sampling = sampling_settings(rollout, rollout.temperature, self.models.policy.model, self.tokenizer)
        self.watchdog = Watchdog(config, runtime.device.type, runtime.precision)
        self.sampler_name: str | None = self.models.sampler.name
        self.learners = self.models.learners
        self.state = {"cursor": 0, "kl_coef": config.algo.kl.coef}
        self.fingerprints = {"data.train": self.prompts.fingerprint, **self.models.fingerprints, **rewards.fingerprints}

    def evaluate(self) -> tuple[Metrics, list[Record]]:
        assert self.held_out is not None
        return join_evaluations({name: self._evaluate_on(prompts) for name, prompts in self.held_out.by_set().items()})

    def _evaluate_on(self, held_out: PromptSet) -> tuple[Metrics, list[Record]]:
        scored = self.score_held_out(held_out.first(self.config.eval.max_prompts))
        metrics = {
            f"eval/{name}": value
            for name, value in rollout_metrics(scored).items()
            if name.startswith(("reward/", "completion/", "episode/", "tools/"))
        }
        return metrics, completion_records(scored)

    def score_held_out(self, prompts: list[Prompt]) -> ScoredGroups:
        """Every evaluation uses the same random numbers, so that a change in its figure is the model's."""
        settings, sampling = self.config.eval, self.sampling
        if settings.temperature is not None:
            sampling = replace(sampling, drawing=sampling.drawing._replace(temperature=settings.temperature))
        return self.collector.sample(prompts, settings.samples, sampling, stream="eval", step=0).await_scores()

    def merit(self, evaluation: Metrics) -> float | None:
        return evaluation.get("eval/reward/mean")

    def prepare_to_save(self) -> None:
        pass

    def _sample(self, step: int, phases: Phases) -> Rollout:
        settings = self.config.rollout

        def sample_next_prompts(first_draw: int) -> Rollout:
            prompts = self.prompts.draw(self.state["cursor"], settings.prompts_per_step)
            self.state["cursor"] += len(prompts)
            return self.collector.sample(
                prompts, settings.group_size, self.sampling, stream="train", step=step, first_draw=first_draw
            )

        return sample_with_refills(sample_next_prompts, settings.max_refills, phases)


def _point_out_surprises(rollout: RolloutConfig, prompts: int) -> None:
    if prompts < rollout.prompts_per_step:
        logger.info("A step takes %d prompts and the data has %d, so they repeat.", rollout.prompts_per_step, prompts)
    if rollout.top_p < 1 or rollout.top_k or rollout.min_p:
        logger.warning(
            "rollout.top_p, top_k and min_p bias the gradient: samples come from a cut distribution, "
            "and log-probabilities from the whole one."
        )
