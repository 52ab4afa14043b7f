"""`rlhf train`: prompts -> sample -> score -> shape -> estimate -> replay buffer -> update."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from rlhf.algo import kl
from rlhf.algo.estimation import Estimator
from rlhf.analysis.warnings import Health, on_device
from rlhf.config.schema import TrainConfig
from rlhf.memory.plan import plan_memory
from rlhf.rewards.combine import Rewards
from rlhf.rollout.collector import Collector, Rollout, sampling_settings
from rlhf.rollout.metrics import experience_metrics, records, rollout_metrics, scores_differ, token_details
from rlhf.runs.result import Run
from rlhf.runtime.phases import Phases
from rlhf.runtime.runtime import Runtime
from rlhf.training.actors import Actors
from rlhf.training.advantages import estimate, load_estimator, shape_rewards
from rlhf.training.batch import Batch
from rlhf.training.driver import Callback, Metrics, Records, run_stage
from rlhf.training.replay_buffer import ReplayBuffer
from rlhf.training.setup import read_prompts
from rlhf.training.updates import Updates
from rlhf.types import Group, ScoredGroups

logger = logging.getLogger(__name__)


def train(
    config: TrainConfig,
    *,
    rows: Any = None,
    functions: dict[str, Callable[..., Any]] | None = None,
    estimator: Estimator | None = None,
    callbacks: Sequence[Callback] = (),
) -> Run:
    build = partial(PolicyTraining, config, rows=rows, functions=functions, estimator=estimator)
    return run_stage(config, "train", "-".join(filter(None, [config.task, config.algo.name])), build, callbacks)


class PolicyTraining:
    def step(self, step: int, phases: Phases) -> tuple[Metrics, Records]:
        config, kl_coef = self.config, self.state["kl_coef"]
        groups, await_scores, metrics = self._collect(step, phases)
        with phases("forward"):  # Meanwhile, rewards are computed in the background.
            batch = self.actors.annotate(Batch.of(groups))
        with phases("reward"):
            scored = await_scores()
        shaped = shape_rewards(batch, [score for _, scores in scored for score in scores], config.algo, kl_coef)
        experience, estimator_metrics = estimate(self.estimator, batch, shaped, config.algo.estimator)
        buffer = ReplayBuffer(experience, config.algo)
        updates = Updates(self.actors, buffer.experience, kl_coef)
        with phases("update"):
            for rows in buffer.minibatches(config.train.epochs, config.train.minibatches, config.seed, step):
                if not self.actors.critic or step > config.critic.warmup_steps:
                    updates.update_policy(rows)
                if self.actors.critic:
                    updates.update_critic(rows)

        metrics |= {
            **estimator_metrics,
            **rollout_metrics(scored),
            **experience_metrics(experience),
            "kl/coef": kl_coef,
        }
        metrics |= updates.metrics()
        metrics["speed/trained_tokens_per_second"] = updates.trained_tokens / phases.seconds["time/update"]
        if (target := config.algo.kl.target) and "kl/mean" in metrics:
            self.state["kl_coef"] = kl.adapt(
                kl_coef, metrics["kl/mean"], target, len(batch.rows), config.algo.kl.horizon
            )
        if self.collector.processes.is_main:
            self.health.observe(step, metrics)
        dump = records(scored)
        if config.log.tokens:
            dump = [a | b for a, b in zip(dump, token_details(buffer.experience, self.tokenizer), strict=True)]
        return metrics, dump

    def __init__(
        self,
        config: TrainConfig,
        runtime: Runtime,
        stack: ExitStack,
        *,
        rows: Any = None,
        functions: dict[str, Callable[..., Any]] | None = None,
        estimator: Estimator | None = None,
    ) -> None:
        """Whatever can fail quickly comes before the models load."""
        self.config, rollout = config, config.rollout
        self.estimator = estimator or load_estimator(config.algo.estimator)
        prompts = read_prompts(config.model, config.data, rollout.max_new_tokens, config.seed, rows)
        assert prompts.data.train is not None
        self.tokenizer, self.prompts, self.held_out = prompts.tokenizer, prompts.data.train, prompts.data.eval
        self.has_held_out = self.held_out is not None
        self.total_steps = config.train.steps or math.ceil(len(self.prompts) / rollout.prompts_per_step)
        if len(self.prompts) < rollout.prompts_per_step:
            logger.info(
                "A step takes %d prompts and the data has %d, so they repeat.",
                rollout.prompts_per_step,
                len(self.prompts),
            )
        if rollout.top_p < 1 or rollout.top_k or rollout.min_p:
            logger.warning(
                "rollout.top_p, top_k and min_p bias the gradient: samples come from a cut distribution, "
                "and log-probabilities from the whole one."
            )
        plan_memory(config, runtime, prompts)
        rewards = Rewards(
            config.reward,
            config.score,
            max_new_tokens=rollout.max_new_tokens,
            total_steps=self.total_steps,
            columns=self.prompts.columns,
            tokenizer=self.tokenizer,
            runtime=runtime,
            functions=functions,
        )
        stack.enter_context(rewards)
        self.actors = Actors(config, runtime, prompts, self.total_steps)
        self.collector = Collector(self.actors.sampler, rewards, runtime.processes, config.seed)
        self.sampling = sampling_settings(rollout, rollout.temperature, self.actors.policy.model, self.tokenizer)
        self.health = Health(on_device(config, runtime.device.type))
        self.sampler_name: str | None = self.actors.sampler.name
        self.learners = self.actors.learners
        self.state: dict[str, Any] = {"cursor": 0, "kl_coef": config.algo.kl.coef}
        self.fingerprints = {"data.train": self.prompts.fingerprint, **self.actors.fingerprints, **rewards.fingerprints}

    def evaluate(self) -> tuple[Metrics, Records]:
        """Every evaluation uses the same random numbers, so that a change in its figure is the model's."""
        assert self.held_out is not None
        config = self.config.eval
        prompts = self.held_out.draw(0, min(len(self.held_out), config.max_prompts or len(self.held_out)))
        sampling = self.sampling
        if config.temperature is not None:
            sampling = replace(sampling, drawing=sampling.drawing._replace(temperature=config.temperature))
        scored = self.collector.sample(prompts, config.samples, sampling, stream="eval", step=0).scored()
        kept = ("reward/", "completion/")
        return {
            f"eval/{name}": value for name, value in rollout_metrics(scored).items() if name.startswith(kept)
        }, records(scored)

    def merit(self, evaluation: Metrics) -> float | None:
        return evaluation.get("eval/reward/mean")

    def prepare_to_save(self) -> None:
        pass

    def sample(self, step: int, first_draw: int = 0) -> Rollout:
        """Takes the next prompts of the data."""
        rollout = self.config.rollout
        prompts = self.prompts.draw(self.state["cursor"], rollout.prompts_per_step)
        self.state["cursor"] += len(prompts)
        return self.collector.sample(
            prompts, rollout.group_size, self.sampling, stream="train", step=step, first_draw=first_draw
        )

    def _collect(self, step: int, phases: Phases) -> tuple[list[Group], Callable[[], ScoredGroups], Metrics]:
        """With `rollout.max_refills`, groups of equal scores are replaced by new draws, as far as those go."""
        wanted, most_refills = self.config.rollout.prompts_per_step, self.config.rollout.max_refills
        drawn: ScoredGroups = []
        metrics: Metrics = {}
        tokens = 0
        for refills in range(most_refills + 1):
            with phases("rollout"):
                rollout = self.sample(step, first_draw=refills * wanted)
            tokens += sum(len(one.ids) for group in rollout.groups for one in group.completions)
            metrics["speed/sampled_tokens_per_second"] = tokens / phases.seconds["time/rollout"]
            if not most_refills:
                return rollout.groups, rollout.scored, metrics
            with phases("reward"):
                drawn += rollout.scored()
            if sum(scores_differ(scores) for _, scores in drawn) >= wanted:
                break
        kept = sorted(drawn, key=lambda group: not scores_differ(group[1]))[:wanted]
        metrics["batch/refills"] = refills
        if (unfiltered := rollout_metrics(drawn).get("reward/mean")) is not None:
            metrics["batch/drawn_reward"] = unfiltered
        return [group for group, _ in kept], lambda: kept, metrics
