"""The loop of reinforcement learning: prompts -> episodes -> score -> shape -> estimate -> replay buffer -> update."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack

from rlhf.algo import kl
from rlhf.algo.estimation import Estimator
from rlhf.algo.losses import Loss
from rlhf.config.schema.rollout import RolloutConfig
from rlhf.config.schema.stages import TrainConfig
from rlhf.data.mixture import Mixture
from rlhf.data.prompts import PromptSet
from rlhf.data.splits import overlap_metrics
from rlhf.rollout.episode import EpisodeRunner
from rlhf.rollout.prompts import Prompts
from rlhf.rollout.queue import RolloutQueue
from rlhf.rollout.records import completion_records, join_evaluations, rollout_metrics
from rlhf.rollout.worker import Collector, LocalProducer, Producer, open_rewards, planned_steps, sampling_settings
from rlhf.runtime.out_of_memory import Phases
from rlhf.runtime.runtime import Runtime
from rlhf.tracking.diagnostics import Watchdog
from rlhf.training.remote import RemoteWorker
from rlhf.training.rl.advantages import estimate, shape_rewards
from rlhf.training.rl.batch import Batch, Experience, experience_metrics, token_details
from rlhf.training.rl.loss import load_loss, require_separate_rows
from rlhf.training.rl.models import Models
from rlhf.training.rl.replay_buffer import ReplayBuffer
from rlhf.training.rl.teacher import kl_to_teacher
from rlhf.training.rl.update import Updates
from rlhf.types import Metrics, Prompt, Record, RewardFunction, ScoredGroups

logger = logging.getLogger(__name__)


class PolicyTraining:
    """The objective of `rlhf train`. `step` comes first, because it is the part to read."""

    models: Models
    """The policy, which is the model being trained, with its sampler, the reference and the critic."""
    rollouts: RolloutQueue
    """Samples and scores each step's episodes, here or in other processes."""
    estimator: Estimator
    loss: Loss
    state: Record
    """The place in the data, the KL coefficient, and whether the data needs our format for tools."""

    def step(self, step: int, phases: Phases) -> tuple[Metrics, list[Record]]:
        algo, train, kl_coef = self.config.algo, self.config.train, self.state["kl_coef"]

        # Play a group of episodes for each prompt: one turn each, or many with an environment.
        # Scoring starts in the background. With `rollout.lag`, both began that many steps ago.
        rollout = self.rollouts.take(step, self.state["cursor"], phases)
        self.state["cursor"] = rollout.next_cursor

        # Ask the reference model and the critic about each token, and then wait for the scores.
        with phases("forward"):
            batch = self.models.add_reference_and_values(Batch.of(rollout.groups))
        scored_groups = self.rollouts.await_scores(rollout, phases)

        # Take the KL penalty off the scores, and turn them into an advantage for each token.
        estimator_input = shape_rewards(batch, scored_groups, algo, kl_coef)
        experience, estimator_metrics = self.processes.on_each(
            lambda: estimate(self.estimator, batch, estimator_input, algo.estimator)
        )

        # Take an optimiser step on each minibatch. With `algo.whiten`, the buffer first normalises the advantages.
        buffer = ReplayBuffer(experience, algo)
        self.try_loss(buffer.experience)
        updates = Updates(self.models, buffer.experience, self.loss, algo, kl_coef, self.config.rollout.max_new_tokens)
        with phases("update"):
            for rows in buffer.minibatches(train.epochs, train.minibatches, self.config.seed, step):
                if step > self.models.critic_warmup_steps:
                    updates.update_policy(rows)
                if self.models.critic:
                    updates.update_critic(rows)

        # Only the main process logs, so only it describes the episodes.
        is_main = self.processes.is_main
        metrics = estimator_metrics | (rollout_metrics(scored_groups) if is_main else {}) | rollout.metrics
        metrics |= experience_metrics(updates.experience, is_stale=self.config.rollout.lag > 0)
        metrics |= {"kl/coef": kl_coef, "policy/staleness": step - 1 - rollout.order.version} | updates.metrics()
        metrics["speed/trained_tokens_per_second"] = updates.trained_tokens / phases.seconds["time/update"]
        if algo.kl.target and "kl/mean" in metrics:
            completions = len(batch.rows)
            self.state["kl_coef"] = kl.adapt(kl_coef, metrics["kl/mean"], algo.kl.target, completions, algo.kl.horizon)
        if not is_main:
            return metrics, []

        self.watchdog.observe(step, metrics)
        records = completion_records(scored_groups)
        if self.config.log.tokens:
            for record, details in zip(records, token_details(updates.experience, self.tokenizer), strict=True):
                record |= details
        return metrics, records

    def __init__(
        self,
        config: TrainConfig,
        runtime: Runtime,
        stack: ExitStack,
        prompts: Prompts,
        player: EpisodeRunner | RemoteWorker,
        estimator: Estimator,
        functions: Mapping[str, RewardFunction] | None = None,
        loss: Loss | None = None,
    ) -> None:
        """`player` plays the episodes in this process, or stands for the sampling processes that do."""
        self.config, self.estimator, self.processes = config, estimator, runtime.processes
        self.loss = loss or load_loss(config.algo.loss)
        self._loss_was_tried = not config.algo.loss.path
        rollout = config.rollout
        self.tokenizer, self.prompts, self.held_out = prompts.tokenizer, prompts.training, prompts.data.eval
        self.training_data: Mixture[Prompt] = self.prompts
        self.has_held_out = self.held_out is not None
        self.total_steps = planned_steps(config, self.prompts)
        _point_out_surprises(rollout, len(self.prompts))

        producer: Producer
        self.sampler_name: str | None
        self.fingerprints = {"data.train": self.prompts.fingerprint}
        if isinstance(player, RemoteWorker):
            producer = player
            player.start_loading()
            self.models = Models(config, runtime, prompts, self.total_steps, samples=False)
            self.fingerprints |= self.models.fingerprints
            self.sampler_name, theirs = player.follow(self.models.learners["model"], self.fingerprints)
            self.fingerprints |= theirs
        else:
            # The rewards come before the models, because a mistake in them shows sooner.
            rewards = stack.enter_context(open_rewards(config, prompts, runtime, functions))
            self.models = Models(config, runtime, prompts, self.total_steps)
            self.fingerprints |= self.models.fingerprints | rewards.fingerprints
            assert self.models.sampler is not None
            self.sampler_name = self.models.sampler.name
            self.collector = Collector(self.models.sampler, player, rewards, runtime.processes, config.seed)
            self.sampling = sampling_settings(rollout, rollout.temperature, self.models.policy.model, self.tokenizer)
            producer = LocalProducer(config, self.collector, self.sampling, self.prompts)

        self.rollouts = RolloutQueue(producer, rollout.lag, self.total_steps, self.prompts, runtime.processes)
        self.watchdog = Watchdog(config, runtime.is_exact)
        self.learners = self.models.learners
        self.state = {"cursor": 0, "kl_coef": config.algo.kl.coef, "tool_format": prompts.data.uses_tool_format}

    def try_loss(self, experience: Experience) -> None:
        """A user's own, once, on the first batch that can show whether it mixes completions."""
        if not self._loss_was_tried:
            arguments = self.loss, experience, self.config.algo.loss, self.models.runtime.device
            self._loss_was_tried = self.processes.on_each(lambda: require_separate_rows(*arguments))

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
        # A mean over samples estimates a KL only at the temperature that drew them. At another it can be negative.
        teacher, config = self.models.teacher, self.config
        if teacher and config.eval.temperature in (None, config.rollout.temperature):
            metrics["eval/teacher/kl"] = kl_to_teacher(self.models.policy, teacher, scored, self.models.runtime)
        return metrics | overlap_metrics(held_out), completion_records(scored)

    def score_held_out(self, prompts: list[Prompt]) -> ScoredGroups:
        return self.rollouts.evaluate(prompts)

    def merit(self, evaluation: Metrics) -> float | None:
        if self.config.only_follows_teacher:
            return -evaluation["eval/teacher/kl"] if "eval/teacher/kl" in evaluation else None
        return evaluation.get("eval/reward/mean")

    def prepare_to_save(self) -> None:
        pass

    def in_flight(self, step: int) -> list[Record]:
        return self.rollouts.in_flight(step)

    def restore_in_flight(self, batches: list[Record]) -> None:
        self.rollouts.restore(batches)


def _point_out_surprises(rollout: RolloutConfig, prompts: int) -> None:
    if prompts < rollout.prompts_per_step:
        logger.info("A step takes %d prompts and the data has %d, so they repeat.", rollout.prompts_per_step, prompts)
    if rollout.processes and not rollout.lag:
        logger.info("Sampling and training processes take turns. With rollout.lag=1 they would work at the same time.")
    if rollout.top_p < 1 or rollout.top_k or rollout.min_p:
        logger.warning(
            "rollout.top_p, top_k and min_p bias the gradient: samples come from a cut distribution, "
            "and log-probabilities from the whole one."
        )
