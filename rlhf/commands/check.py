"""`rlhf check`: tries `train`'s arguments on a few prompts, and says what will stop the run from learning."""

import logging
from contextlib import ExitStack

from rlhf.config.schema.rollout import RolloutConfig
from rlhf.config.schema.stages import TrainConfig
from rlhf.errors import UserError
from rlhf.evaluation import preview
from rlhf.memory.advice import shortage
from rlhf.memory.estimate import RunShape
from rlhf.memory.plan import describe_run, may_refuse
from rlhf.models.backbone import infer
from rlhf.rollout.episode import open_player
from rlhf.rollout.prompts import read_training_prompts
from rlhf.rollout.records import rollout_metrics
from rlhf.runtime.allocator import reused_memory
from rlhf.runtime.out_of_memory import Phases
from rlhf.runtime.runtime import Runtime
from rlhf.tracking.diagnostics import RunSettings, diagnose
from rlhf.training.rl.advantages import estimate, load_estimator, shape_rewards
from rlhf.training.rl.batch import Batch, Experience
from rlhf.training.rl.loop import PolicyTraining
from rlhf.training.rl.replay_buffer import ReplayBuffer
from rlhf.training.rl.teacher import kl_to_teacher
from rlhf.types import Metrics, Prompt, ScoredGroups

logger = logging.getLogger(__name__)


def check(config: TrainConfig) -> dict[str, str]:
    """Returns the troubles that it found, by kind. Writes no file and changes no weight."""
    runtime, estimator = Runtime(config.train), load_estimator(config.algo.estimator)
    prompts = read_training_prompts(config)
    groups = _groups_to_sample(config.rollout, runtime)
    with reused_memory(runtime.device), ExitStack() as stack:
        player = open_player(config, prompts, runtime.processes, stack)
        shape = describe_run(config, runtime, prompts.training, player.tool_tokens)
        if runtime.processes.is_main:
            if not config.env.is_set:  # An episode's prompt is known only once it is played.
                preview.show_first_prompt(prompts)
            preview.show_prompt_lengths(prompts)
            if shape:
                preview.show_memory(shape)
        if shape and config.train.check_memory:
            _require_room_to_sample(shape, runtime)

        with Phases()("loading"):
            training = PolicyTraining(config, runtime, stack, prompts, player, estimator)
        runtime.announce(training.sampler_name)
        stack.enter_context(runtime.tf32())
        scored, found, experience = _try_a_batch(training, groups)
        if runtime.processes.is_main:
            if config.env.is_set:
                preview.show_episode(scored, prompts.tokenizer)
            preview.show_groups(scored)
            preview.show_metrics(f"Over {len(scored)} groups of {config.rollout.group_size}", scored, found)
        training.try_loss(experience)
        held_out_trouble = None
        for name, held_out in prompts.data.eval.by_set().items() if prompts.data.eval else ():
            held_out_trouble = _try_held_out(training, name, held_out.first(groups)) or held_out_trouble
        del training

    metrics = rollout_metrics(scored) | found
    troubles = diagnose(RunSettings.of(config, runtime.is_exact), metrics, metrics)
    if shape and (message := shortage(shape)):
        troubles["memory"] = message
    if held_out_trouble and "unscored" not in troubles:
        troubles["held out"] = held_out_trouble
    if prompts.data.eval and all(one.is_training_data for one in prompts.data.eval.by_set().values()):
        troubles["training data"] = (
            "Every evaluation prompt is also trained on, so nothing will show whether the model generalises. "
            "Give other prompts in data.eval, or use data.holdout in its place."
        )
    if runtime.processes.is_main:
        _conclude(troubles, metrics)
    return troubles


def _require_room_to_sample(shape: RunShape, runtime: Runtime) -> None:
    needs = shape.estimate()
    to_sample = sum(needs.always.values()) - needs.always["optimiser"] + sum(needs.phases.get("sampling", {}).values())
    if may_refuse(shape, runtime) and to_sample > shape.capacity:
        raise UserError(f"{shortage(shape)}\nNothing was sampled. To try anyway, add train.check_memory=false.")


def _groups_to_sample(rollout: RolloutConfig, runtime: Runtime) -> int:
    if runtime.device.type == "cuda":
        return 32
    return 8 if rollout.group_size * rollout.max_new_tokens <= 512 else 4


def _try_a_batch(training: PolicyTraining, groups: int) -> tuple[ScoredGroups, Metrics, Experience]:
    """The first step of the run up to where its update would begin."""
    algo, group_size = training.config.algo, training.config.rollout.group_size
    models, phases = training.models, Phases()
    prompts = training.prompts.draw(0, groups)
    logger.info("Sampling %d groups of %d.", len(prompts), group_size)
    with phases("rollout"):
        rollout = training.collector.sample(prompts, group_size, training.sampling, stream="train", step=1)
    with phases("reward"):
        scored = rollout.await_scores()
    with phases("forward"):
        batch = models.add_reference_and_values(Batch.of(rollout.groups))
        by_trainer = batch.spread(infer(models.policy, batch.all_examples, models.runtime))
    shaped = shape_rewards(batch, scored, algo, algo.kl.coef)
    experience, metrics = estimate(training.estimator, batch, shaped, algo.estimator)
    metrics["policy/logprob_gap"] = (by_trainer - batch.sampled).abs().max().item()
    if models.teacher:
        metrics["teacher/kl"] = kl_to_teacher(models.policy, models.teacher, scored, models.runtime)
    return scored, metrics, ReplayBuffer(experience, algo).experience


def _try_held_out(training: PolicyTraining, name: str, prompts: list[Prompt]) -> str | None:
    key = f"data.eval.{name}" if name else "data.eval"
    advice = f"Check that the rows of {key} have the columns that the reward reads."
    try:
        with Phases()("eval"):
            scored = training.score_held_out(prompts)
    except UserError as error:
        raise UserError(f"On held-out rows: {error} {advice}") from None
    if training.processes.is_main:
        preview.show_metrics(f"Over {len(scored)} held-out prompts{name and ' of '}{name}", scored)
    share = rollout_metrics(scored)["batch/unscored"]
    return f"{share:.0%} of held-out completions have no score. {advice}" if share >= 0.25 else None


def _conclude(troubles: dict[str, str], metrics: Metrics) -> None:
    if metrics["completion/truncated"] >= 0.9 and "cut" not in troubles:
        logger.info("Nearly all completions run to rollout.max_new_tokens. That is fine if the reward needs no ending.")
    for message in troubles.values():
        logger.warning(message)
    if not troubles:
        logger.info("Nothing here should stop this run from learning. `rlhf train` takes the same arguments.")
