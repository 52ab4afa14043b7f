"""`rlhf gradients`: gives the same batches to every estimator, and measures each one's noise and bias."""

import json
import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from rlhf.config.schema.stages import TrainConfig
from rlhf.config.study import GradientPlan
from rlhf.config.validation import to_dict
from rlhf.errors import UserError
from rlhf.evaluation.gradient_noise import GradientResults, SizeResults, measure
from rlhf.evaluation.intervals import mean_or_none
from rlhf.memory.plan import plan_memory
from rlhf.rollout.episode import open_player
from rlhf.rollout.prompts import read_training_prompts
from rlhf.runs.checkpoint.rebuild import StartingPoint
from rlhf.runs.folder import make_dated_folder
from rlhf.runs.paths import absolute_paths, working_in
from rlhf.runs.records import to_json
from rlhf.runs.results import StudyFolder, require_unused
from rlhf.runtime.allocator import reused_memory
from rlhf.runtime.out_of_memory import Phases
from rlhf.runtime.runtime import Runtime
from rlhf.tracking.console import print_table
from rlhf.tracking.report.page import write_gradient_report
from rlhf.training.rl.gradients import GradientArm, GradientMeter, Sketches
from rlhf.training.rl.loop import PolicyTraining

logger = logging.getLogger(__name__)

NO_CRITIC = (
    "it needs a critic, and this model has none. Name a checkpoint of a run with algo=ppo as the first argument."
)
BATCH_METRICS = ("reward/mean", "reward/std", "batch/equal_groups", "batch/unscored", "completion/length")


def gradients(plan: GradientPlan) -> None:
    runtime = Runtime(plan.shared.train)
    on_main = runtime.processes.on_main
    on_main(lambda: require_unused(plan.shared.run.dir))
    start = on_main(lambda: StartingPoint.of(plan.shared.model, plan.shared.critic))
    wants_critic = [name for name, algo in plan.arms.items() if algo.estimator.needs_critic]
    unmeasured = {} if start.has_critic else dict.fromkeys(wants_critic, NO_CRITIC)
    directory = Path.cwd()
    arms = {}
    for name in (name for name in plan.arms if name not in unmeasured):
        with working_in(directory):
            arms[name] = GradientArm.of(plan.arms[name])
    if not arms:
        raise UserError(f"{wants_critic[0]} cannot be measured: {NO_CRITIC}")

    by_size = {}
    with reused_memory(runtime.device), ExitStack() as stack:
        config = _with_models(plan.shared, start, has_critic=bool(wants_critic) and start.has_critic)
        stack.enter_context(absolute_paths(config))
        meter = GradientMeter(_load(config, start, next(iter(arms.values())), runtime, stack))
        stack.enter_context(runtime.tf32())
        for size in plan.group_sizes:
            able = {name: arm for name, arm in arms.items() if size > 1 or not arm.algo.estimator.needs_groups}
            sketches = meter.measure(able, plan.batches, plan.completions // size, size)
            by_size[size] = _analyse(sketches, plan.completions)
        del meter

    group_size = plan.shared.rollout.group_size
    results = GradientResults(list(plan.arms), by_size, group_size, plan.completions, plan.batches, unmeasured)
    on_main(lambda: _publish(plan, results))


def _with_models(config: TrainConfig, start: StartingPoint, has_critic: bool) -> TrainConfig:
    algo = replace(config.algo, estimator=replace(config.algo.estimator, needs_critic=has_critic))
    return replace(config, model=start.model, critic=start.critic, algo=algo)


def _load(
    config: TrainConfig, start: StartingPoint, arm: GradientArm, runtime: Runtime, stack: ExitStack
) -> PolicyTraining:
    prompts = read_training_prompts(config)
    player = open_player(config, prompts, runtime.processes, stack)
    plan_memory(config, runtime, prompts.training, player.tool_tokens)
    with Phases()("loading"):
        training = PolicyTraining(config, runtime, stack, prompts, player, arm.estimator, loss=arm.loss)
        start.restore(training.learners, training.models.fingerprints, runtime.processes)
    runtime.announce(training.sampler_name)
    return training


def _analyse(sketches: Sketches, completions: int) -> SizeResults:
    figures = {name: measure(own, sketches.true, completions) for name, own in sketches.arms.items()}
    means = {key: mean_or_none(batch.get(key) for batch in sketches.metrics) for key in BATCH_METRICS}
    return SizeResults(figures, {key: mean for key, mean in means.items() if mean is not None})


def _publish(plan: GradientPlan, results: GradientResults) -> None:
    print_table(results.verdict(), *results.table(["noise", "relative_noise", "alignment"]))
    given = plan.shared.run.dir
    folder = StudyFolder(Path(given).expanduser() if given else make_dated_folder("gradients"))
    folder.path.mkdir(parents=True, exist_ok=True)
    record = {"model": plan.shared.model.name, **results.record()}
    folder.write_results(json.loads(to_json(record | {"plan": to_dict(plan)})))  # With null for what is not finite.
    write_gradient_report(folder.report_file, record, results.table())
    logger.info("Results: %s\nReport:  %s", folder.results_file, folder.report_file)
