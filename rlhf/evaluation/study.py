"""Ranking runs: a study's arms over their seeds, and a sweep's single runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import pairwise

from rlhf.config.diff import changed_eval_keys, changed_keys, is_marked
from rlhf.config.schema.fields import MEASURE
from rlhf.config.schema.rewards import SOURCE_TYPES, relative_sources
from rlhf.config.schema.stages import StageConfig, TrainConfig
from rlhf.evaluation.race import Race
from rlhf.runs.logs import RunHistory
from rlhf.tracking.changes import run_warnings
from rlhf.tracking.formatting import BESIDE_REWARD, Table, duration, held_out_sets, is_mishap, metric_name, number
from rlhf.tracking.intervals import CONFIDENCE, Difference, interval, mean_or_none, paired_differences, winner
from rlhf.types import Record

LAST_STEPS = 5
# Refills leave the groups of equal rewards out of the training reward.
TRAINING_REWARD_KEYS = ("rollout.max_refills", "data.weights")
LOWER_IS_BETTER = ("loss", "teacher/kl")


def ranking_metric(kind: str, configs: Sequence[StageConfig]) -> str:
    """Its name after `eval/`. DPO's loss changes its scale with beta, so preferences are ranked by accuracy."""
    if kind != "train":
        return "loss" if kind == "sft" else "accuracy"
    has_no_reward = all(isinstance(config, TrainConfig) and config.only_follows_teacher for config in configs)
    return "teacher/kl" if has_no_reward else "reward/mean"


class Measure:
    """One figure for each of these runs, as fair to all as their configs allow."""

    def __init__(self, runs: Sequence[RunHistory], metric: str = "reward/mean") -> None:
        self.held_out = all(run.series(f"eval/{metric}") for run in runs)
        self.is_training_data = not self.held_out or any(run.series("eval/is_training_data") for run in runs)
        self.key = f"eval/{metric}" if self.held_out else metric if "/" in metric else f"train/{metric}"
        changed = _changed_keys([run.config for run in runs])
        is_reward = metric == "reward/mean"
        # A penalty that only some runs pay, such as DAPO's for length, would decide the ranking by itself.
        groups = ("score", "reward") if is_reward else ()
        self.by_sources = [group for group in groups if any(key.startswith(group) for key in changed)]
        self._sources = _shared_sources(runs) if is_reward else {}
        self._relative = sorted({name for run in runs for name in _relative_sources(run)}) if is_reward else []

        deciding: tuple[str, ...] = () if self.held_out else TRAINING_REWARD_KEYS
        if self.is_training_data or any(run.series("eval/left_out") or not run.config["data"]["eval"] for run in runs):
            deciding += ("data.train", "data.split", "data.config")
        if not self._sources:
            deciding += ("reward",) if is_reward else ("teacher.",)
        self.uneven = [key for key in changed if is_marked(key, MEASURE) or key.startswith(deciding)]
        """The keys by which the runs are measured on other prompts, or on another scale."""
        if not self.held_out and any(map(_has_curriculum, runs)):
            self.uneven.append("the prompts that a curriculum chose")

    def of(self, run: RunHistory, key: str | None = None) -> float | None:
        """`key` is that of a further held-out set."""
        key = key or self.key
        holds_relative = self._relative and not self.held_out  # An evaluation's score has left them out already.
        if not (holds_relative or (self.by_sources and self._sources)):
            return _final(run, key)
        means = {name: _final(run, key.removesuffix("mean") + name) for name in self._sources}
        parts = [self._sources[name] * mean for name, mean in means.items() if mean is not None]
        return sum(parts) if parts else None

    def by_step(self, run: RunHistory) -> dict[int, float]:
        """The same figure at each evaluation."""
        at_each = {row["step"]: self.of(replace(run, evals=[row])) for row in run.evals}
        return {step: figure for step, figure in at_each.items() if figure is not None}

    def beside(self, run: RunHistory, metric: str) -> float | None:
        """Another metric of the answers that the figure is about."""
        return _final(run, f"eval/{metric}" if self.held_out else metric)

    def logged(self, runs: Iterable[RunHistory]) -> list[str]:
        """The metrics that `beside` finds in any of these runs."""
        last = [row for run in runs for row in (run.evals if self.held_out else run.metrics)[-1:]]
        return list(dict.fromkeys(key.removeprefix("eval/") for row in last for key in row))

    def notes(self, what: str) -> list[str]:
        """`what` is `arms` or `runs`."""
        notes = []
        if self._relative:
            notes.append(f"Sources that only compare within a group do not count: {', '.join(self._relative)}.")
            if not (self.held_out or self._sources):
                return [*notes, f"To rank the {what}, give them all a source that scores each completion by itself."]
        if "reward" in self.by_sources and self._sources:
            notes.append(f"The {what} differ in `reward`, so only what they share counts: {', '.join(self._sources)}.")
        if "score" in self.by_sources:
            notes.append(f"The {what} differ in `score`, so the reward is the sources' weighted sum before it.")
        if not self.held_out:
            name = metric_name(self.key)
            notes.append(f"Without evaluation data, the {name} is the training {name} of the last {LAST_STEPS} steps.")
            if self.uneven:
                notes.append(f"Held-out data, as from data.holdout, would measure all {what} alike.")
        return notes


class SweepResults:
    def __init__(self, outcomes: Mapping[str, RunHistory | Exception | None], metric: str) -> None:
        self._runs = {name: run for name, run in outcomes.items() if isinstance(run, RunHistory)}
        self._failed = [name for name in outcomes if name not in self._runs]
        self.measure = measure = Measure(list(self._runs.values()), metric)
        self.name = metric_name(measure.key, ["eval/is_training_data"] if measure.is_training_data else [])
        known = [(name, figure) for name, run in self._runs.items() if (figure := measure.of(run)) is not None]
        self.figures = dict(sorted(known, key=lambda item: item[1], reverse=metric not in LOWER_IS_BETTER))
        """By the run's name, best first, for those that have one."""

    def table(self) -> Table:
        beside = [metric for metric in BESIDE_REWARD if metric in self.measure.logged(self._runs.values())]
        rows = []
        for name in dict.fromkeys([*self.figures, *self._runs]):
            run = self._runs[name]
            figures = [self.figures.get(name), *(self.measure.beside(run, metric) for metric in beside)]
            rows.append([name, *map(number, figures), duration(run.summary.get("seconds"))])
        rows += [[name, "failed", *["-"] * len(beside), "-"] for name in self._failed]
        return ["run", self.name, *map(metric_name, beside), "time"], rows

    def verdict(self) -> str:
        return " ".join([self._finding(), *self.measure.notes("runs")])

    def _finding(self) -> str:
        if uneven := self.measure.uneven:
            return f"No run is best: they differ in {', '.join(uneven)}, so their figures measure different things."
        if not self.figures:
            return f"No run is best: none has any {self.name} at its end."
        figure = next(iter(self.figures.values()))
        best, *ties = [name for name in self.figures if self.figures[name] == figure]
        return (
            f"The best run is {self._runs[best].folder}, whose {self.name} is {number(figure)}. "
            + (f"It ties with {', '.join(ties)}. " if ties else "")
            + "One run of each cannot tell a lead from luck."
        )


class StudyResults:
    """`runs` holds each arm's finished runs, in the order of their seeds."""

    def __init__(self, runs: Mapping[str, Sequence[RunHistory]], seeds: int) -> None:
        self.seeds = seeds
        every = [run for arm in runs.values() for run in arm]
        self.measure = Measure(every)
        self.sets = list(dict.fromkeys(name for run in every if run.evals for name in held_out_sets(run.evals[-1])))
        self._trained_sets = {one for one in self.sets for run in every if run.series(f"eval/{one}/is_training_data")}
        logged = self.measure.logged(every)
        self._beside = [metric for metric in BESIDE_REWARD if metric in logged]
        self._details = [metric for metric in logged if _is_detail(metric)]
        self.arms = {arm: self._arm_results(arm_runs) for arm, arm_runs in runs.items()}
        # An arm that lost a seed is not ranked: the runs that survive are likely its better ones.
        rewards = {arm: list(results["rewards"].values()) for arm, results in self.arms.items()}
        self.ranked = {arm: values for arm, values in rewards.items() if len(values) == seeds}
        self.differences = [] if self.measure.uneven else paired_differences(self.ranked)
        can_race = self.measure.held_out and not self.measure.uneven
        self.race = Race.of({arm: runs[arm] for arm in self.ranked}, self.measure.by_step) if can_race else None

    def record(self) -> Record:
        return {
            "metric": self.measure.key.replace("mean", "<source>") if self.measure.by_sources else self.measure.key,
            "is_training_data": self.measure.is_training_data,
            "confidence": CONFIDENCE,
            "winner": winner(self.differences),
            "verdict": self.verdict(),
            "arms": self.arms,
            "differences": [asdict(difference) for difference in self.differences],
            "to_reach": self.race.record() if self.race else None,
        }

    def table(self) -> Table:
        reward = "held-out reward" if self.measure.held_out else "final training reward"
        if self.measure.held_out and self.measure.is_training_data:
            reward = "reward on training data"
        elif self.sets:
            reward = f"reward on {self.sets[0]}"
        others = [f"on {name}{' (training data)' if name in self._trained_sets else ''}" for name in self.sets[1:]]
        headers = ["arm", "seeds", reward, f"{CONFIDENCE:.0%} interval", *map(metric_name, self._beside), *others]
        headers += ["KL", "time", "peak memory"]
        rows = [
            [
                arm,
                f"{len(results['rewards'])} of {self.seeds}" if arm not in self.ranked else str(self.seeds),
                number(results["reward"]),
                _span(results["interval"]),
                *(number(results["metrics"][metric]) for metric in self._beside),
                *(number(results["sets"][name]) for name in self.sets[1:]),
                number(results["kl"]),
                duration(results["seconds"]),
                "-" if results["peak_memory_gb"] is None else f"{results['peak_memory_gb']:.1f} GB",
            ]
            for arm, results in self.arms.items()
        ]
        return headers, rows

    def details(self) -> Table:
        """A row for each of the rewards' own metrics, and for each value of `eval.group_by`."""
        rows = []
        for metric in self._details:
            means = [results["metrics"][metric] for results in self.arms.values()]
            if any(means) or not is_mishap(metric):
                rows.append([metric_name(metric), *map(number, means)])
        return ["", *self.arms], rows

    def warnings(self) -> list[str]:
        """Those of each arm's first seed that has any."""
        warnings = []
        for arm, results in self.arms.items():
            for seed, own in list(results["warnings"].items())[:1]:
                warnings += [f"{arm}, seed {seed}: {warning}" for warning in own]
        return warnings

    def verdict(self) -> str:
        finding = self._finding()
        sentences = [f"On training data only: {finding}" if self.measure.is_training_data else finding]
        if unranked := [arm for arm in self.arms if arm not in self.ranked]:
            sentences.append(f"Not ranked, for lack of a result on every seed: {', '.join(unranked)}.")
        if doubted := [arm for arm, results in self.arms.items() if results["warnings"]]:
            sentences.append(f"The gain comes with loops or longer answers in: {', '.join(doubted)}.")
        if len(self.sets) > 1 and not self.measure.is_training_data:
            sentences.append(f"The ranking is by the first held-out set, {self.sets[0]}.")
        return " ".join([*sentences, *self.measure.notes("arms")])

    def _finding(self) -> str:
        if uneven := self.measure.uneven:
            return f"No winner: the arms differ in {', '.join(uneven)}, so their rewards measure different things."
        if not self.differences:
            return "No winner: that takes two arms with results."
        if self.seeds == 1:
            return "No winner: one seed cannot tell the arms apart. Raise compare.seeds."
        runner_up = self.differences[0]
        best = runner_up.higher
        if winner(self.differences):
            return f"{best} wins: over {self.seeds} paired seeds it is above every other arm ({_gap(runner_up)})."
        close = [pair for pair in self.differences if pair.higher == best and not pair.is_clear]
        rivals = " or ".join(pair.lower for pair in close)
        finding = f"No winner: {self.seeds} seeds cannot tell {best} apart from {rivals} ({_gap(close[0])})."
        clear = [f"{pair.higher} is above {pair.lower}" for pair in self.differences if pair.is_clear]
        return finding + (f" They do show that {', '.join(clear)}." if clear else "")

    def _arm_results(self, runs: Sequence[RunHistory]) -> Record:
        by_seed = {run.config["seed"]: self.measure.of(run) for run in runs}
        rewards = {seed: reward for seed, reward in by_seed.items() if reward is not None}
        keys = {name: f"eval/{name}/reward/mean" for name in self.sets}
        sets = {name: mean_or_none(self.measure.of(run, key) for run in runs) for name, key in keys.items()}
        metrics = (*self._beside, *self._details)
        return {
            "reward": mean_or_none(rewards.values()),
            "interval": interval(list(rewards.values())),
            "rewards": rewards,
            "metrics": {metric: mean_or_none(self.measure.beside(run, metric) for run in runs) for metric in metrics},
            "warnings": {run.config["seed"]: own for run in runs if (own := run_warnings(run.folder))},
            "kl": mean_or_none(_final(run, "kl/mean") for run in runs),
            "seconds": mean_or_none(run.summary.get("seconds") for run in runs),
            "peak_memory_gb": mean_or_none(run.summary.get("peak_memory_gb") for run in runs),
        } | ({"sets": sets} if sets else {})


def _has_curriculum(run: RunHistory) -> bool:
    """Its training reward then follows the prompts and hints, even among runs that have the same one."""
    own = run.config.get("curriculum", {})
    return own.get("name") == "adaptive" or any(own.get(key) for key in ("hint_column", "path"))


def _is_detail(metric: str) -> bool:
    is_of_a_source = metric.startswith("reward/") and metric not in ("reward/mean", "reward/std")
    return is_of_a_source or metric.startswith("by/") or metric == "completion/greedy_repeating"


def keys_that_change_the_measure(configs: Sequence[Record]) -> list[str]:
    return [key for key in _changed_keys(configs) if is_marked(key, MEASURE) or key.startswith(("reward", "score."))]


def _changed_keys(configs: Sequence[Record]) -> list[str]:
    changed: list[str] = []
    for first, other in pairwise(configs):
        changed += [*changed_keys(first, other), *changed_eval_keys(first, other)]
    return list(dict.fromkeys(changed))


def _shared_sources(runs: Sequence[RunHistory]) -> dict[str, float]:
    """The weight of each reward source that counts, and is the same in every run."""
    shared = {}
    for name, source in runs[0].config["reward"].items() if runs else ():
        alone = [{"reward": {name: run.config["reward"].get(name, {})}} for run in runs]
        counts = source["weight"] and name not in _relative_sources(runs[0])
        if counts and not any(changed_keys(alone[0], other) for other in alone):
            shared[name] = source["weight"]
    return shared


def _relative_sources(run: RunHistory) -> list[str]:
    return relative_sources({name: SOURCE_TYPES[one["type"]](**one) for name, one in run.config["reward"].items()})


def _final(run: RunHistory, key: str) -> float | None:
    """A run whose last figures are not finite has none, since its earlier ones were another model's."""
    rows = run.evals[-1:] if key.startswith("eval/") else run.metrics[-LAST_STEPS:]
    return mean_or_none(row.get(key) for row in rows)


def _span(bounds: tuple[float, float] | None) -> str:
    return "-" if bounds is None else f"{number(bounds[0])} to {number(bounds[1])}"


def _gap(pair: Difference) -> str:
    bounds = "" if pair.interval is None else f", interval {_span(pair.interval)}"
    return f"it leads {pair.lower} by {number(pair.mean)}{bounds}"
