"""`rlhf check`: tries `train`'s arguments on a few prompts, and says what will stop the run from learning."""

import logging
import math
from dataclasses import replace
from statistics import median
from typing import Any

from rlhf.algo.estimation import Estimator
from rlhf.analysis.warnings import diagnose, on_device
from rlhf.config.schema import TrainConfig
from rlhf.errors import UserError
from rlhf.memory.estimate import Job
from rlhf.memory.plan import first_prompts, gigabytes, may_refuse, shortage, size_up
from rlhf.models.placement import infer
from rlhf.rewards.combine import Rewards
from rlhf.rollout.collector import Collector, sampling_settings
from rlhf.rollout.metrics import rollout_metrics, scores_differ
from rlhf.runtime.phases import Phases
from rlhf.runtime.runtime import Runtime
from rlhf.runtime.usage import reused_memory
from rlhf.tracking.console import print_table
from rlhf.tracking.formatting import number, prompt_text, shorten
from rlhf.training.actors import Actors, examples_of
from rlhf.training.advantages import estimate, load_estimator, shape_rewards
from rlhf.training.batch import Batch
from rlhf.training.setup import Prompts, read_prompts
from rlhf.types import ScoredGroups

logger = logging.getLogger(__name__)

SHOWN_GROUPS = 3
SHOWN_COMPLETIONS = 4
SHOWN_CHARACTERS = 300


def check(config: TrainConfig) -> dict[str, str]:
    """Returns the troubles that it found, by kind. Writes no file and changes no weight."""
    runtime, estimator = Runtime(config.train), load_estimator(config.algo.estimator)
    prompts = read_prompts(config.model, config.data, config.rollout.max_new_tokens, config.seed)
    job = size_up(config, runtime, prompts)
    if runtime.processes.is_main:
        _show_prompts(config, prompts)
        if job:
            _show_memory(job)
    if job and may_refuse(runtime) and _bytes_to_sample(job) > job.capacity and config.train.check_memory:
        raise UserError(f"{shortage(job)}\nNothing was sampled. To try anyway, add train.check_memory=false.")

    with reused_memory():
        scored, metrics = _try_a_batch(config, runtime, prompts, estimator)
    precision: Any = runtime.precision
    as_run = replace(config, train=replace(config.train, precision=precision))
    troubles = diagnose(on_device(as_run, runtime.device.type), metrics, metrics)
    if job and (message := shortage(job)):
        troubles["memory"] = message
    if runtime.processes.is_main:
        _show_groups(scored)
        _show_figures(config, scored, metrics)
        _conclude(troubles, metrics)
    return troubles


def _bytes_to_sample(job: Job) -> float:
    needs = job.estimate()
    return sum(needs.always.values()) - needs.always["optimiser"] + sum(needs.phases["sampling"].values())


def _try_a_batch(
    config: TrainConfig, runtime: Runtime, prompts: Prompts, estimator: Estimator
) -> tuple[ScoredGroups, dict[str, float]]:
    """The first step of the run on fewer prompts, up to where its update would begin."""
    rollout, data, phases = config.rollout, prompts.data.train, Phases()
    assert data is not None
    steps = config.train.steps or math.ceil(len(data) / rollout.prompts_per_step)
    facts: dict[str, Any] = {"max_new_tokens": rollout.max_new_tokens, "total_steps": steps, "columns": data.columns}
    with phases("loading"):
        rewards = Rewards(config.reward, config.score, tokenizer=prompts.tokenizer, runtime=runtime, **facts)
    with rewards:
        with phases("loading"):
            actors = Actors(config, runtime, prompts, steps)
        runtime.announce(actors.sampler.name)
        sampling = sampling_settings(rollout, rollout.temperature, actors.policy.model, prompts.tokenizer)
        collector = Collector(actors.sampler, rewards, runtime.processes, config.seed)
        drawn = data.draw(0, _groups_to_sample(config, runtime))
        logger.info("Sampling %d groups of %d.", len(drawn), rollout.group_size)
        with phases("rollout"), runtime.tf32():
            sampled = collector.sample(drawn, rollout.group_size, sampling, stream="train", step=1)
        with phases("reward"), runtime.tf32():
            scored = sampled.scored()
    with phases("forward"), runtime.tf32():
        batch = actors.annotate(Batch.of(sampled.groups))
        trainers = batch.spread(infer(actors.policy, examples_of(batch), runtime))
    scores = [score for _, group_scores in scored for score in group_scores]
    estimate(estimator, batch, shape_rewards(batch, scores, config.algo, config.algo.kl.coef), config.algo.estimator)
    return scored, rollout_metrics(scored) | {"policy/logprob_gap": (trainers - batch.sampled).abs().max().item()}


def _groups_to_sample(config: TrainConfig, runtime: Runtime) -> int:
    if runtime.device.type == "cuda":
        return 32
    return 8 if config.rollout.group_size * config.rollout.max_new_tokens <= 512 else 4


def _show_prompts(config: TrainConfig, prompts: Prompts) -> None:
    assert prompts.data.train is not None
    first = prompts.data.train.draw(0, 1)[0]
    last_tokens = " ".join(repr(prompts.tokenizer.decode([token])) for token in first.ids[-6:])
    print_table(None, ["The first prompt, exactly as the model will see it"], [[first.text]])
    columns = [(f"column {name}", shorten(repr(value), SHOWN_CHARACTERS)) for name, value in first.columns.items()]
    print_table(None, ["About that prompt", ""], [("last tokens", last_tokens), *columns])

    rows = []
    for name, data in (("training", prompts.data.train), ("held out", prompts.data.eval)):
        if data:
            lengths = [len(ids) for ids in first_prompts(data)]
            rows.append(
                (name, len(data), data.dropped, len(lengths), min(lengths), round(median(lengths)), max(lengths))
            )
    title = f"Prompt lengths in tokens (the limit is {prompts.max_prompt_tokens})"
    print_table(title, ["prompts", "kept", "dropped", "measured", "shortest", "median", "longest"], rows)


def _show_memory(job: Job) -> None:
    needs = job.estimate()
    rows = [
        (when, gigabytes(sum(parts.values())), _listed(parts))
        for when, parts in {"always": needs.always, **{f"+ {name}": p for name, p in needs.phases.items()}}.items()
    ]
    title = (
        f"Estimated {'GPU ' if job.is_gpu else ''}memory{' of each process' if job.processes > 1 else ''}: "
        f"{gigabytes(needs.peak)} at the peak, of {gigabytes(job.capacity)}, "
        f"with train.micro_batch_tokens={job.micro_batch_tokens}"
    )
    print_table(title, ["when", "size", "of which, in GB"], rows)


def _listed(parts: dict[str, float]) -> str:
    return ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size >= 5e7)


def _show_groups(scored: ScoredGroups) -> None:
    """Groups whose rewards differ come first: they show what the model will be pushed towards."""
    for group, scores in sorted(scored, key=lambda group: not scores_differ(group[1]))[:SHOWN_GROUPS]:
        ranked = sorted(
            zip(group.completions, scores, strict=True),
            key=lambda row: math.inf if row[1].total is None else -row[1].total,
        )
        if len(ranked) > SHOWN_COMPLETIONS:
            del ranked[SHOWN_COMPLETIONS // 2 : -SHOWN_COMPLETIONS // 2]
        rows = [
            (
                repr(shorten(completion.text, SHOWN_CHARACTERS)),
                "cut" if completion.finish_reason == "length" else "ended",
                *map(number, (score.total, *score.by_source.values())),
            )
            for completion, score in ranked
        ]
        title = f"Prompt: {shorten(prompt_text(group.prompt.raw), SHOWN_CHARACTERS)!r}"
        if "answer" in group.prompt.columns:
            title += f"  Answer: {shorten(repr(group.prompt.columns['answer']), SHOWN_CHARACTERS // 3)}"
        print_table(title, ["best and worst completions", "", "score", *scores[0].by_source], rows)


def _show_figures(config: TrainConfig, scored: ScoredGroups, metrics: dict[str, float]) -> None:
    shares = {
        "batch/equal_groups": "groups whose rewards are all equal",
        "completion/truncated": "completions cut at the limit",
        "batch/unscored": "completions without a score",
    }
    rows = [
        ("reward, mean", number(metrics.get("reward/mean"))),
        ("reward, standard deviation", number(metrics.get("reward/std"))),
        *((f"reward.{name}, mean", number(metrics.get(f"reward/{name}"))) for name in config.reward),
        *((meaning, f"{metrics[name]:.0%}") for name, meaning in shares.items() if name in metrics),
        ("tokens in a completion, mean", f"{metrics['completion/length']:.1f}"),
        ("largest sampler-trainer gap in a log-probability", f"{metrics['policy/logprob_gap']:.1e}"),
    ]
    print_table(None, [f"Over {len(scored)} groups of {config.rollout.group_size}", ""], rows)


def _conclude(troubles: dict[str, str], metrics: dict[str, float]) -> None:
    if metrics["completion/truncated"] >= 0.9 and "cut" not in troubles:
        logger.info("Nearly all completions run to rollout.max_new_tokens. That is fine if the reward needs no ending.")
    for message in troubles.values():
        logger.warning(message)
    if not troubles:
        logger.info("Nothing here should stop this run from learning. `rlhf train` takes the same arguments.")
