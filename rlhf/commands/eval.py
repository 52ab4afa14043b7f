"""`rlhf eval`: samples a model on held-out prompts and scores it, alone or against a second model."""

import gc
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from rlhf.config.schema.inference import EvalConfig
from rlhf.config.validation import to_dict
from rlhf.data.prompts import PromptSet
from rlhf.data.splits import EvalRows
from rlhf.envs.tools import Function
from rlhf.evaluation.intervals import CONFIDENCE
from rlhf.evaluation.scorecard import scorecard, show_examples, show_scorecard
from rlhf.rollout.evaluation import EvaluatedModel, common_prompts, kl_by_prompt, sample_and_score
from rlhf.rollout.player import open_player
from rlhf.rollout.records import completion_records, join_records
from rlhf.runs.folder import make_dated_folder
from rlhf.runs.paths import absolute_paths
from rlhf.runs.results import EvaluationFolder, require_unused
from rlhf.runtime.allocator import reused_memory
from rlhf.runtime.distributed.failures import ending_together
from rlhf.runtime.out_of_memory import Phases
from rlhf.runtime.runtime import Runtime
from rlhf.types import Record, RewardFunction, ScoredGroups

logger = logging.getLogger(__name__)


@ending_together()
def eval(
    config: EvalConfig,
    *,
    rows: object = None,
    eval_rows: EvalRows | None = None,
    functions: Mapping[str, RewardFunction] | None = None,
    tools: Sequence[Function] = (),
    env: object = None,
) -> Record:
    """Every process calls this, and gets what eval.json holds. The keywords are the objects of `rlhf.evaluate`."""
    runtime = Runtime(config.train)
    runtime.processes.on_main(lambda: require_unused(config.run.dir))

    results: list[dict[str, ScoredGroups]] = []  # For each model, by held-out set.
    kl: dict[str, list[float]] = {}
    with reused_memory(runtime.device), Phases()("eval"), absolute_paths(config):
        named = {"model.name": config.model}
        if config.against:
            named["against"] = replace(config.model, name=config.against, revision=None)
        models = [EvaluatedModel(key, model, config, rows, eval_rows, functions) for key, model in named.items()]
        # One model at a time, so that only one need fit.
        for model, sets in zip(models, common_prompts(models, config.eval.max_prompts), strict=True):
            with model.rewards(config, model.held_out.columns, runtime, functions) as rewards, ExitStack() as stack:
                player = open_player(config, model.prompts, runtime.processes, stack, tools, env)
                policy = model.load(runtime, config.eval.temperature, model.held_out)
                results.append(sample_and_score(policy, model, sets, player, rewards, runtime))
            if len(results) == 2 and model.tokenizer.get_vocab() == models[0].tokenizer.get_vocab():
                with runtime.tf32():
                    kl = {name: kl_by_prompt(results[0][name], policy, sets[name], runtime) for name in sets}
            del policy
            gc.collect()
    return runtime.processes.on_main(lambda: _publish(config, models[0].held_out.by_set(), results, kl))


def _publish(
    config: EvalConfig,
    held_out: dict[str, PromptSet],
    results: list[dict[str, ScoredGroups]],
    kl: dict[str, list[float]],
) -> Record:
    rollout = config.rollout
    settings = {
        "names": {"model": config.model.name, "against": config.against},
        "samples": config.eval.samples,
        "temperature": config.eval.temperature,
        "pass_score": config.eval.pass_score,
        "is_narrowed": bool(not config.eval.temperature or rollout.top_p < 1 or rollout.top_k or rollout.min_p),
    }
    sets = {}
    for name in results[0]:
        scored = [by_set[name] for by_set in results]
        own = held_out[name]
        sets[name] = {"prompts": len(scored[0]), "left_out": own.left_out, "is_training_data": own.is_training_data}
        sets[name] |= scorecard(scored, kl.get(name), config.eval.pass_score)
        show_examples(scored)
        show_scorecard(settings | sets[name], CONFIDENCE, name)
    summary = settings | next(iter(sets.values())) | ({} if "" in sets else {"sets": sets})

    records = [join_records({name: completion_records(scored) for name, scored in one.items()}) for one in results]
    folder = EvaluationFolder(Path(config.run.dir).expanduser() if config.run.dir else make_dated_folder("eval"))
    folder.write(to_dict(config), summary, records)
    logger.info("Figures: %s\nAnswers: %s", folder.scorecard_file, folder.completion_files[0])
    return folder.scorecard()
