"""`rlhf eval`: samples a model on held-out prompts and scores it, alone or against a second model."""

import gc
import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from rlhf.analysis.intervals import CONFIDENCE
from rlhf.analysis.scorecard import scorecard
from rlhf.config.build import to_dict
from rlhf.config.evaluation import EvalConfig
from rlhf.rollout.evaluation import EvaluatedModel, common_prompts, kl_by_prompt, sample_and_score
from rlhf.rollout.player import open_player
from rlhf.rollout.records import completion_records
from rlhf.runs.evaluation import EvaluationFolder, require_unused
from rlhf.runs.folder import make_dated_folder
from rlhf.runtime.allocator import reused_memory
from rlhf.runtime.phases import Phases
from rlhf.runtime.runtime import Runtime
from rlhf.tracking.scorecard import show_examples, show_scorecard
from rlhf.types import ScoredGroups

logger = logging.getLogger(__name__)


def eval(config: EvalConfig) -> None:
    """Every process calls this."""
    runtime = Runtime(config.train)
    runtime.processes.on_main(lambda: require_unused(config.run.dir))
    models = [EvaluatedModel("model.name", config.model, config)]
    if config.against:
        models.append(EvaluatedModel("against", replace(config.model, name=config.against, revision=None), config))

    results: list[ScoredGroups] = []
    kl = None
    with reused_memory(runtime.device), Phases()("eval"):
        # One model at a time, so that only one need fit.
        for model, prompts in zip(models, common_prompts(models, config.eval.max_prompts), strict=True):
            with model.rewards(config, model.held_out.columns, runtime) as rewards, ExitStack() as stack:
                player = open_player(config, model.prompts, runtime.processes, stack)
                policy = model.load(runtime, config.eval.temperature, model.held_out)
                results.append(sample_and_score(policy, model, prompts, player, rewards, runtime))
            if len(results) == 2 and model.tokenizer.get_vocab() == models[0].tokenizer.get_vocab():
                with runtime.tf32():
                    kl = kl_by_prompt(results[0], policy, prompts, runtime)
            del policy
            gc.collect()
    runtime.processes.on_main(lambda: _publish(config, results, kl))


def _publish(config: EvalConfig, results: list[ScoredGroups], kl: list[float] | None) -> None:
    summary = {
        "names": {"model": config.model.name, "against": config.against},
        "prompts": len(results[0]),
        "samples": config.eval.samples,
        "temperature": config.eval.temperature,
        "pass_score": config.eval.pass_score,
        **scorecard(results, kl, config.eval.pass_score),
    }
    show_examples(results)
    show_scorecard(summary, CONFIDENCE)
    folder = EvaluationFolder(Path(config.run.dir).expanduser() if config.run.dir else make_dated_folder("eval"))
    folder.write(to_dict(config), summary, [completion_records(scored) for scored in results])
    logger.info("Figures: %s\nAnswers: %s", folder.scorecard_file, folder.completion_files[0])
