"""`rlhf gradients`: gives the same batches to every estimator, and measures each one's noise and bias."""

import json
import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from rlhf.config.schema.model import CriticConfig, ModelConfig
from rlhf.config.study import GradientPlan
from rlhf.config.validation import build, to_dict
from rlhf.errors import UserError
from rlhf.evaluation.gradient_noise import GradientResults
from rlhf.rollout.named_model import NamedModel
from rlhf.runs.checkpoint.manifest import CheckpointState
from rlhf.runs.checkpoint.rebuild import model_config
from rlhf.runs.checkpoint.store import restore_weights
from rlhf.runs.folder import make_dated_folder
from rlhf.runs.migrations import is_same_fingerprint
from rlhf.runs.paths import absolute_paths, directory_of_checkpoint, seen_from_here, working_in
from rlhf.runs.records import to_json
from rlhf.runs.results import StudyFolder, require_unused
from rlhf.runtime.allocator import reused_memory
from rlhf.runtime.out_of_memory import Phases
from rlhf.runtime.runtime import Runtime
from rlhf.tracking.console import print_table
from rlhf.tracking.report.page import write_gradient_report
from rlhf.training.rl.gradients import GradientMeter
from rlhf.training.rl.loop import Algorithm, PolicyTraining, load_training

logger = logging.getLogger(__name__)

NO_CRITIC = (
    "it needs a critic, and this model has none. Name a checkpoint of a run with algo=ppo as the first argument."
)


def gradients(plan: GradientPlan) -> None:
    runtime = Runtime(plan.shared.train)
    on_main = runtime.processes.on_main
    on_main(lambda: require_unused(plan.shared.run.dir))
    find_start = partial(NamedModel.of, "model.name", plan.shared.model, prefers_checkpoint=True)
    start = on_main(lambda: replace(find_start(), weights={}))  # `_restore` sends them one at a time.
    model, critic, roles = _starting_point(start, plan.shared.critic)
    has_critic = "critic" in roles or bool(critic.name)
    wants_critic = [name for name, algo in plan.arms.items() if algo.estimator.needs_critic]
    unmeasured = {} if has_critic else dict.fromkeys(wants_critic, NO_CRITIC)
    directory = Path.cwd()
    arms = {}
    for name in (name for name in plan.arms if name not in unmeasured):
        with working_in(directory):
            arms[name] = Algorithm(plan.arms[name])
    if not arms:
        raise UserError(f"{wants_critic[0]} cannot be measured: {NO_CRITIC}")

    by_size = {}
    with reused_memory(runtime.device), ExitStack() as stack:
        estimator = replace(plan.shared.algo.estimator, needs_critic=bool(wants_critic) and has_critic)
        config = replace(plan.shared, model=model, critic=critic, algo=replace(plan.shared.algo, estimator=estimator))
        stack.enter_context(absolute_paths(config))
        with Phases()("loading"):
            training = load_training(config, runtime, stack, algorithm=next(iter(arms.values())))
            if start.checkpoint:
                _restore(training, *start.checkpoint, roles)
        runtime.announce(training.sampler_name)
        meter = GradientMeter(training)
        stack.enter_context(runtime.tf32())
        for size in plan.group_sizes:
            able = {name: arm for name, arm in arms.items() if size > 1 or not arm.config.estimator.needs_groups}
            by_size[size] = meter.measure(able, plan.batches, plan.completions, size)
        del meter, training

    group_size = plan.shared.rollout.group_size
    results = GradientResults(list(plan.arms), by_size, group_size, plan.completions, plan.batches, unmeasured)
    on_main(lambda: _publish(plan, results))


def _starting_point(start: NamedModel, critic: CriticConfig) -> tuple[ModelConfig, CriticConfig, list[str]]:
    """The models to load, and the roles whose weights then come from the checkpoint."""
    if not start.checkpoint:
        return start.config, critic, []
    (folder, state), named = start.checkpoint, start.config
    if state["kind"] == "rm":
        raise UserError(f"model.name: {start.name!r} scores text and cannot write any. Use it as critic.name.")
    stored = model_config(state)
    model = replace(
        stored,
        name=named.name,
        chat_template=named.chat_template,
        lora=replace(stored.lora, dropout=0.0),
        fast_path=named.fast_path,
        compile=named.compile,
    )
    if "critic" not in state.get("learners", {}) or (critic.name and critic.name != state["config"]["critic"]["name"]):
        return model, critic, ["model"]
    critic = build(CriticConfig, state["config"]["critic"])
    critic.name = critic.name and seen_from_here(critic.name, directory_of_checkpoint(folder, state))
    return model, critic, ["model", "critic"]


def _restore(training: PolicyTraining, folder: Path, state: CheckpointState, roles: list[str]) -> None:
    for key, current in training.models.fingerprints.items():
        is_replaced = key == "critic.name" and "critic" not in roles
        if not is_replaced and not is_same_fingerprint(state["fingerprints"].get(key, current), current):
            raise UserError(f"{key}: the model that {folder} started from has changed since. Restore it.")
    for role, learner in training.learners.items():
        if role in roles:
            restore_weights(folder, role, learner, training.runtime.processes)


def _publish(plan: GradientPlan, results: GradientResults) -> None:
    print_table(results.verdict(), *results.table(["noise", "relative_noise", "alignment"]))
    given = plan.shared.run.dir
    folder = StudyFolder(Path(given).expanduser() if given else make_dated_folder("gradients"))
    folder.path.mkdir(parents=True, exist_ok=True)
    record = {"model": plan.shared.model.name, **results.record()}
    folder.write_results(json.loads(to_json(record | {"plan": to_dict(plan)})))  # With null for what is not finite.
    write_gradient_report(folder.report_file, record, results.table())
    logger.info("Results: %s\nReport:  %s", folder.results_file, folder.report_file)
