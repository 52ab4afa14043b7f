"""`rlhf check`: tries `train`'s arguments on a few prompts, and says what will stop the run and how long it takes."""

import logging
import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

from rlhf.chat.pictures import with_placeholders
from rlhf.config.schema.rewards import only_compares
from rlhf.config.schema.rollout import RolloutConfig
from rlhf.config.schema.stages import TrainConfig
from rlhf.data.sft_term import read_sft_term
from rlhf.errors import TrainingError, UserError
from rlhf.memory.advice import gigabytes, shortage
from rlhf.memory.estimate import RunShape
from rlhf.memory.plan import choices, describe_run, first_prompts, may_refuse
from rlhf.rollout.curriculum.base import GroupResult
from rlhf.rollout.curriculum.chooser import PromptChooser
from rlhf.rollout.prompts import BlankPrompts, Prompts, read_prompts
from rlhf.rollout.records import rollout_metrics, scores_differ
from rlhf.rollout.training_worker import TrainingWorker
from rlhf.runs.paths import absolute_paths
from rlhf.runtime import clock
from rlhf.runtime.allocator import reused_memory
from rlhf.runtime.out_of_memory import Phases
from rlhf.runtime.runtime import Runtime
from rlhf.tracking.console import print_table
from rlhf.tracking.diagnostics import find_troubles
from rlhf.tracking.display import rewards_own_metrics
from rlhf.tracking.formatting import duration, number, prompt_text, shorten
from rlhf.tracking.progress import showing_progress
from rlhf.training.bf16_gain import suggest_bf16
from rlhf.training.budget import Pace, ending_seconds, is_regular
from rlhf.training.rates import too_little_learning
from rlhf.training.rl.batch import Experience
from rlhf.training.rl.forecast import Forecast, Trial, WarmStartTrial, forecast, without_learning
from rlhf.training.rl.loop import Algorithm, PolicyTraining
from rlhf.training.rl.sft_term import SftTerm
from rlhf.training.rl.teacher import kl_to_teacher
from rlhf.training.rl.warm_start import Lesson, texts_of
from rlhf.types import Metrics, Picture, Prompt, ScoredGroups

logger = logging.getLogger(__name__)

MOST_DRAFTS = 16
SHOWN_GROUPS = 3
SHOWN_COMPLETIONS = 4
SHOWN_CHARACTERS = 300
ENDINGS = {"stop": "ended", "length": "cut", "max_turns": "out of turns", "env_error": "failed"}


def check(config: TrainConfig) -> dict[str, str]:
    """Returns the troubles that it found, by kind. Writes no file and changes no weight."""
    began = clock.claim_start()
    runtime = Runtime(config.train)
    groups = _groups_to_sample(config.rollout, runtime)
    with reused_memory(runtime.device), absolute_paths(config), ExitStack() as stack:
        prompts = read_prompts(config)
        sft_data = read_sft_term(config, prompts.tokenizer, prompts.context, prompts.processor)
        algorithm = Algorithm(config.algo)
        worker = TrainingWorker(config, prompts, runtime, stack)
        shape = describe_run(config, runtime, prompts.training, worker.tool_tokens, sft_data)
        if runtime.processes.is_main:
            if not config.env.is_set:  # An episode's prompt is known only once it is played.
                _show_first_prompt(prompts)
            _show_prompt_lengths(prompts)
            if shape:
                _show_memory(shape)
        if shape and config.train.check_memory:
            _require_room_to_sample(shape, runtime)

        with Phases()("loading"), showing_progress("Loading"):
            training = PolicyTraining(without_learning(config), runtime, prompts, worker, algorithm, sft_data)
        loading_seconds = clock.now() - began
        runtime.announce(training.sampler_name)
        suggest_bf16(training.models.policy, runtime)
        stack.enter_context(runtime.tf32())
        trial, found, experience = _try_a_batch(training, worker, groups)
        scored = trial.scored
        if runtime.processes.is_main:
            if config.env.is_set:
                _show_episode(scored, prompts)
            _show_groups(scored)
            _show_hint(worker.chooser)
            _show_metrics(f"Over {len(scored)} groups of {config.rollout.group_size}", scored, found)
        if sft_data:
            _show_sft_term(training)
        warm_start = _try_warm_start(training)
        repairs_nothing = warm_start and not warm_start.lesson.repaired
        algorithm.check_loss(experience, runtime)
        held_out_trouble, update_trouble, held_out_trials = None, None, {}
        for name, held_out in training.held_out.items():
            held_out_trials[name], trouble = _try_held_out(worker, name, held_out.first(groups))
            held_out_trouble = trouble or held_out_trouble
        steps = training.total_steps
        if experience.scored.any() and not (shape and shortage(shape)):
            try:
                with Phases()("update"), showing_progress("Timing an update"):
                    expected = forecast(training, trial, experience, held_out_trials, warm_start)
                steps = runtime.processes.broadcast(_expected_steps(expected, training, loading_seconds))
                if runtime.processes.is_main:
                    _show_time(expected, training, steps)
            except TrainingError as error:
                if runtime.processes.count > 1:  # The others may be waiting for this one.
                    raise
                update_trouble = f"A trial update failed. {error}"
        updates = training.models.updates_until(steps, "model")
        advice = too_little_learning(config, steps, updates, is_cut_by_budget=steps < training.total_steps)
        if steps <= config.algo.warm_start.steps:
            advice = (
                f"This run ends after step {steps}, so no reward trains it. Lower algo.warm_start.steps, or raise "
                f"train.{'budget' if steps < training.total_steps else 'steps'}."
            )
        held_out_sets = list(training.held_out.values())
        del training, worker, warm_start

    metrics = rollout_metrics(scored) | found
    troubles = find_troubles(config, runtime.is_exact, metrics, metrics)
    if shape and (message := shortage(shape)):
        troubles["memory"] = message
    if repairs_nothing:
        troubles["warm start"] = (
            "algo.warm_start.repair gave an answer for none of the drafts, so those steps would teach nothing. "
            "Loosen its rules, or raise rollout.max_new_tokens if the drafts are cut."
        )
    if update_trouble:
        troubles["update"] = update_trouble
    if held_out_trouble and "unscored" not in troubles:
        troubles["held out"] = held_out_trouble
    if held_out_sets and all(one.is_training_data for one in held_out_sets):
        troubles["training data"] = (
            "Every evaluation prompt is also trained on, so nothing will show whether the model generalises. "
            "Give other prompts in data.eval, or use data.holdout in its place."
        )
    if runtime.processes.is_main:
        _suggest_efficient(config, metrics)
        _conclude(troubles, metrics, advice)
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


def _try_a_batch(training: PolicyTraining, worker: TrainingWorker, groups: int) -> tuple[Trial, Metrics, Experience]:
    """The first step of the run up to where its update would begin."""
    models, group_size, phases = training.models, training.config.rollout.group_size, Phases()
    logger.info("Sampling %d groups of %d.", groups, group_size)
    with showing_progress("Trying a step"):
        with phases("rollout"):
            choices = worker.chooser.choose({}, 0, groups)
            rollout = worker.sample(list(map(worker.chooser.prompt, choices)), group_size, stream="train", step=1)
        with phases("reward"):
            scored = rollout.await_scores()
        with phases("forward"):
            batch = training.annotate(rollout.groups)
        own_pass = Phases()  # A step does not make it.
        with own_pass("forward"):
            gaps = (batch.infer(models.policy, models.runtime) - batch.sampled).abs()
    # A mistake in a user's curriculum shows here.
    worker.chooser.observe({}, [GroupResult.of(one.draw, choices[one.draw].row, one, own) for one, own in scored])
    experience = training.advantages(training.algorithm, batch, scored, training.state["kl_coef"])
    metrics = experience.estimator_metrics | {"policy/logprob_gap": gaps.max().item()}
    if models.teacher:
        metrics["teacher/kl"] = kl_to_teacher(models.policy, models.teacher, scored, models.runtime)
    return Trial(scored, phases.seconds | {"time/policy": own_pass.seconds["time/forward"]}), metrics, experience


def _try_warm_start(training: PolicyTraining) -> WarmStartTrial | None:
    if not (warm_start := training.warm_start):
        return None
    prompts = training.train_set.draw(0, min(training.config.algo.warm_start.batch_size, MOST_DRAFTS))
    with Phases()("rollout"), showing_progress("Drafting"):
        drafts = warm_start.draft(prompts)
    lesson = warm_start.lesson(prompts, texts_of(drafts), training.models)
    if training.runtime.processes.is_main:
        _show_lesson(lesson)
    return WarmStartTrial(list(drafts.values()), lesson)


def _try_held_out(worker: TrainingWorker, name: str, prompts: list[Prompt]) -> tuple[Trial, str | None]:
    key = f"data.eval.{name}" if name else "data.eval"
    advice = f"Check that the rows of {key} have the columns that the reward reads."
    phases = Phases()
    try:
        with Phases()("eval"), showing_progress("Trying held-out prompts"):
            rollout = worker.sample_held_out(prompts)
            with phases("reward"):
                scored = rollout.await_scores()
    except UserError as error:
        raise UserError(f"On held-out rows: {error} {advice}") from None
    if worker.processes.is_main:
        _show_metrics(f"Over {len(scored)} held-out prompts{name and ' of '}{name}", scored)
    share = rollout_metrics(scored)["batch/unscored"]
    lacks_scores = share >= 0.25 and not only_compares(worker.config.reward)
    trouble = f"{share:.0%} of held-out completions have no score. {advice}" if lacks_scores else None
    return Trial(scored, phases.seconds), trouble


def _suggest_efficient(config: TrainConfig, metrics: Metrics) -> None:
    share, algo = metrics.get("batch/equal_groups", 0), config.algo
    is_wasted = algo.estimator.needs_groups and not algo.distill.coef
    advice = "If you have worked solutions, train on them first with `rlhf sft`, which gains most."
    if algo.name != "efficient":
        advice = f"Try algo=efficient, which skips such rows when they come round again. {advice}"
    if share > 0.5 and is_wasted:
        logger.info("%.0f%% of the groups have equal rewards, and teach nothing. %s", 100 * share, advice)


def _conclude(troubles: dict[str, str], metrics: Metrics, advice: str | None) -> None:
    """`advice` is no trouble, since a run may be short on purpose."""
    if metrics["completion/truncated"] >= 0.9 and "cut" not in troubles:
        logger.info("Nearly all completions run to rollout.max_new_tokens. That is fine if the reward needs no ending.")
    for message in troubles.values():
        logger.warning(message)
    if advice:
        logger.warning(advice)
    elif not troubles:
        logger.info("Nothing here should stop this run from learning. `rlhf train` takes the same arguments.")


def _show_first_prompt(prompts: Prompts) -> None:
    first = prompts.training.draw(0, 1)[0]
    last_tokens = " ".join(repr(prompts.tokenizer.decode([token])) for token in first.ids[-6:])
    print_table(None, ["The first prompt, exactly as the model will see it"], [[first.text]])
    columns = [(f"column {name}", shorten(_written(value), SHOWN_CHARACTERS)) for name, value in first.columns.items()]
    print_table(None, ["About that prompt", ""], [("last tokens", last_tokens), *columns])


def _written(value: object) -> str:
    if isinstance(value, list) and value and isinstance(value[0], Picture):
        return ", ".join(map(_written, value))
    if not isinstance(value, Picture):
        return repr(value)
    name = repr(value.file.name) if isinstance(value.file, Path) else "a picture"
    return f"{name} of {value.size[0]}x{value.size[1]} pixels"


def _show_prompt_lengths(prompts: Prompts) -> None:
    rows = []
    for name, data in (("training", prompts.data.train), ("held out", prompts.data.eval)):
        if data and not isinstance(data, BlankPrompts):
            lengths = [len(ids) for ids in first_prompts(data)]
            rows.append(
                (name, len(data), data.dropped, len(lengths), min(lengths), round(median(lengths)), max(lengths))
            )
    title = f"Prompt lengths in tokens (the limit is {prompts.max_prompt_tokens})"
    if rows:
        print_table(title, ["prompts", "kept", "dropped", "measured", "shortest", "median", "longest"], rows)


def _show_hint(chooser: PromptChooser) -> None:
    if choice := chooser.hints and chooser.hints.example():
        print_table(
            None, ["A prompt with its longest hint, which must not give the answer"], [[chooser.prompt(choice).text]]
        )


def _show_sft_term(training: PolicyTraining) -> None:
    """Every process must call this together."""
    rows, coef = training.demonstrations(1), training.config.algo.sft.coef
    term = SftTerm(rows, coef, training.models.policy, training.runtime)
    with Phases()("forward"):
        loss = term.measure()
    if not training.runtime.processes.is_main:
        return
    first, decode = rows[0][0], training.tokenizer.decode
    table = [
        ("first row, not trained", repr(shorten(decode(first.ids[: first.prompt_length]), SHOWN_CHARACTERS))),
        ("first row, trained", repr(shorten(decode(first.targets), SHOWN_CHARACTERS))),
        ("rows in a step", len(rows)),
        ("trained tokens in the first step", term.tokens),
        ("policy/sft_loss before training", number(loss)),
    ]
    print_table(None, [f"The supervised term, with algo.sft.coef={coef:g}", ""], table)


def _show_lesson(lesson: Lesson) -> None:
    asked = [prompt_text(prompt.raw) for prompt in lesson.prompts]
    examples = sorted(zip(asked, lesson.drafts, lesson.answers, strict=True), key=lambda example: not example[2])
    rows = [
        ["skipped" if text is None else repr(shorten(text, SHOWN_CHARACTERS)) for text in example]
        for example in examples[:SHOWN_GROUPS]
    ]
    title = f"The supervised start has an answer for {lesson.repaired:.0%} of its first {len(asked)} prompts"
    print_table(title, ["prompt", "draft", "repaired"], rows)


def _show_memory(run: RunShape) -> None:
    needs = run.estimate()
    rows = [
        (when, gigabytes(sum(parts.values())), _listed(parts))
        for when, parts in {"always": needs.always, **{f"+ {name}": p for name, p in needs.phases.items()}}.items()
    ]
    title = (
        f"Estimated {'GPU ' if run.is_gpu else ''}memory{' of each process' if run.processes > 1 else ''}: "
        f"{gigabytes(needs.peak)} at the peak, of {gigabytes(run.capacity)}, "
        f"with {choices(run)}"
    )
    print_table(title, ["when", "size", "of which, in GB"], rows)


def _expected_steps(expected: Forecast, training: PolicyTraining, loading_seconds: float) -> int:
    config, step = training.config, sum(expected.step.values())
    if not config.train.budget:
        return training.total_steps
    pace = Pace(step, expected.evaluation, config.eval.every, ending_seconds(training, config, step))
    left = config.train.budget - loading_seconds - expected.evaluation - expected.drafts
    supervised = min(config.algo.warm_start.steps, training.total_steps)
    steps = replace(pace, step=expected.supervised_step).last_step(0, supervised, left)
    if steps == supervised:
        left += supervised * (step - expected.supervised_step)  # This pace takes them for steps like the others.
        left -= 0 if is_regular(supervised, config.eval.every) else expected.evaluation
        steps = max(pace.last_step(0, training.total_steps, left), supervised)
    return max(steps, 1)


def _show_time(expected: Forecast, training: PolicyTraining, steps: int) -> None:
    budget, every, step = training.config.train.budget, training.config.eval.every, sum(expected.step.values())
    supervised = min(training.config.algo.warm_start.steps, steps)
    evaluations = 1 + (math.ceil(steps / every) if every else 1)
    evaluations += supervised < steps and not is_regular(supervised, every)
    phases = ", ".join(f"{name} {seconds:.1f}" for name, seconds in expected.step.items() if seconds >= 0.05)
    rows = [("step", steps - supervised, f"{step:.1f}", phases)]
    if supervised:
        drafts = ("sampling the drafts", 1, f"{expected.drafts:.1f}", "")
        rows = [drafts, ("supervised step", supervised, f"{expected.supervised_step:.1f}", ""), *rows]
    if expected.evaluation:
        rows.append(("evaluation", evaluations, f"{expected.evaluation:.1f}", ""))
    total = (steps - supervised) * step + evaluations * expected.evaluation
    total += expected.drafts + supervised * expected.supervised_step
    title = f"Estimated time: {duration(total)}, if completions stay this long"
    if budget and steps < training.total_steps:
        title = f"Estimated steps in the {duration(budget)} of train.budget: {steps:,}, if completions stay this long"
    elif steps * expected.skipped > total / 10:
        longest = min(total + steps * expected.skipped, budget or math.inf)
        title += f". Up to {duration(longest)}, as more groups' rewards come to differ"
    print_table(title, ["", "how many", "seconds each", "of which"], rows)


def _listed(parts: dict[str, float]) -> str:
    return ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size >= 5e7)


def _show_episode(scored: ScoredGroups, prompts: Prompts) -> None:
    """The one that did most, token for token, with what is trained and what is only read."""
    played = [episode for group, _ in scored for episode in group.episodes if episode.turns]
    if not played:
        return
    episode = max(played, key=lambda one: (not one.failure, one.tool_calls > one.tool_errors, len(one.turns)))
    pictures = sum((turn.pictures for turn in episode.turns), episode.prompt.pictures)

    def row(part: str, ids: list[int], is_trained: bool = False, reward: float | None = None) -> list[object]:
        text = prompts.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        text = with_placeholders(text, pictures, prompts.processor).replace("\n", "\\n\n")
        return [part, len(ids), "trained" if is_trained else "not trained", number(reward), text]

    rows = []
    ends: dict[int, list[int]] = {}  # By turn, the sequence that it ends.
    for count, (turn, context) in enumerate(zip(episode.turns, episode.contexts, strict=True), start=1):
        earlier = max((place for place, ids in ends.items() if context[: len(ids)] == ids), default=None)
        if earlier is None:
            rows.append(row("whole history" if ends else "prompt", context))
        elif observation := context[len(ends[earlier]) :]:
            rows.append(row("observation" if earlier == count - 1 else f"after turn {earlier}", observation))
        rows.append(row(f"turn {count}", list(turn.completion.ids), is_trained=True, reward=turn.reward))
        ends[count] = [*context, *turn.completion.ids]
    title = f"One episode, exactly as the model saw and wrote it. Its finish_reason is {episode.finish_reason}."
    print_table(title, ["part", "tokens", "", "reward", "text"], rows)


def _show_groups(scored: ScoredGroups) -> None:
    """Groups whose rewards differ come first: they show what the model will be pushed towards."""
    for group, scores in sorted(scored, key=lambda group: not scores_differ(group[1]))[:SHOWN_GROUPS]:
        ranked = sorted(
            zip(group.episodes, scores, strict=True),
            key=lambda row: math.inf if row[1].total is None else -row[1].total,
        )
        if len(ranked) > SHOWN_COMPLETIONS:
            del ranked[SHOWN_COMPLETIONS // 2 : -SHOWN_COMPLETIONS // 2]
        rows = [
            (
                repr(shorten(episode.text, SHOWN_CHARACTERS)),
                ENDINGS[episode.finish_reason],
                *map(number, (score.total, *score.by_source.values())),
            )
            for episode, score in ranked
        ]
        title = f"Prompt: {shorten(prompt_text(group.episodes[0].prompt.raw), SHOWN_CHARACTERS)!r}"
        if "answer" in group.prompt.columns:
            title += f"  Answer: {shorten(repr(group.prompt.columns['answer']), SHOWN_CHARACTERS // 3)}"
        print_table(title, ["best and worst completions", "", "score", *scores[0].by_source], rows)


def _show_metrics(title: str, scored: ScoredGroups, further: Metrics | None = None) -> None:
    metrics, sources = rollout_metrics(scored) | (further or {}), scored[0][1][0].by_source
    shares = {
        "batch/equal_groups": "groups whose rewards are all equal",
        "completion/truncated": "completions cut at the limit",
        "completion/repeating": "completions stuck in a loop",
        "completion/greedy_repeating": "greedy answers stuck in a loop",
        "batch/unscored": "completions without a score",
        "episode/cut_turns": "turns cut at the limit",
        "episode/max_turns": "episodes that ran out of turns",
        "episode/env_errors": "episodes whose environment failed",
    }
    counts = {
        "completion/length": "tokens in a completion",
        "episode/turns": "turns in an episode",
        "tools/calls": "tool calls in an episode",
        "tools/errors": "tool errors in an episode",
    }
    rows = [
        ("reward, mean", number(metrics.get("reward/mean"))),
        ("reward, standard deviation", number(metrics.get("reward/std"))),
        *((f"reward.{name}, mean", number(metrics.get(f"reward/{name}"))) for name in sources),
        *((key, number(metrics[key])) for key in rewards_own_metrics(metrics)),
        *((meaning, f"{metrics[name]:.0%}") for name, meaning in shares.items() if name in metrics),
        *((f"{meaning}, mean", f"{metrics[name]:.1f}") for name, meaning in counts.items() if name in metrics),
    ]
    if "teacher/kl" in metrics:
        rows.append(("KL to the teacher, nats in a completion", number(metrics["teacher/kl"])))
    if "policy/logprob_gap" in metrics:
        rows.append(("largest sampler-trainer gap in a log-probability", f"{metrics['policy/logprob_gap']:.1e}"))
    print_table(None, [title, ""], rows)
