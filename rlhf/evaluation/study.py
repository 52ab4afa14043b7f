"""A study's results: each arm's figures over its seeds, and the verdict."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise

from rlhf.config.diff import changed_keys
from rlhf.evaluation.intervals import CONFIDENCE, Difference, interval, mean_or_none, paired_differences, winner
from rlhf.runs.logs import RunHistory
from rlhf.tracking.formatting import duration, held_out_sets, number
from rlhf.types import Record

LAST_STEPS = 5
MEASURE_KEYS = (
    "data.eval",
    "data.holdout",
    "data.overlap",
    "data.answer_column",
    "eval.max_prompts",
    "eval.temperature",
    "env.name",
    "env.path",
)
# Refills leave the groups of equal rewards out of the training reward.
TRAINING_REWARD_KEYS = ("rollout.max_refills", "data.weights")


class StudyResults:
    """`runs` holds each arm's finished runs, in the order of their seeds."""

    def __init__(self, runs: Mapping[str, Sequence[RunHistory]], seeds: int) -> None:
        self.seeds = seeds
        every = [run for arm in runs.values() for run in arm]
        self.held_out = all(run.series("eval/reward/mean") for run in every)
        self.is_training_data = not self.held_out or any(run.series("eval/is_training_data") for run in every)
        self.sets = list(dict.fromkeys(name for run in every if run.evals for name in held_out_sets(run.evals[-1])))
        self._trained_sets = {
            name for name in self.sets for run in every if run.series(f"eval/{name}/is_training_data")
        }
        # A penalty that only some arms pay, such as DAPO's for length, would decide the ranking by itself.
        changed = _changed_keys(every)
        self.by_sources = [group for group in ("score", "reward") if any(key.startswith(group) for key in changed)]
        self._sources = _shared_sources(every)
        self.uneven = self._uneven_measures(every, changed)
        self._prefix, self._steps = ("eval/reward/", 1) if self.held_out else ("reward/", LAST_STEPS)
        self.arms = {arm: self._arm_results(arm_runs) for arm, arm_runs in runs.items()}
        # An arm that lost a seed is not ranked: the runs that survive are likely its better ones.
        rewards = {arm: list(results["rewards"].values()) for arm, results in self.arms.items()}
        self.ranked = {arm: values for arm, values in rewards.items() if len(values) == seeds}
        self.differences = [] if self.uneven else paired_differences(self.ranked)

    def record(self) -> Record:
        return {
            "metric": self._prefix + ("<source>" if self.by_sources else "mean"),
            "is_training_data": self.is_training_data,
            "confidence": CONFIDENCE,
            "winner": winner(self.differences),
            "verdict": self.verdict(),
            "arms": self.arms,
            "differences": [asdict(difference) for difference in self.differences],
        }

    def table(self) -> tuple[list[str], list[list[str]]]:
        reward = "held-out reward" if self.held_out else "final training reward"
        if self.held_out and self.is_training_data:
            reward = "reward on training data"
        elif self.sets:
            reward = f"reward on {self.sets[0]}"
        others = [f"on {name}{' (training data)' if name in self._trained_sets else ''}" for name in self.sets[1:]]
        headers = ["arm", "seeds", reward, f"{CONFIDENCE:.0%} interval", *others, "KL", "time", "peak memory"]
        rows = [
            [
                arm,
                f"{len(results['rewards'])} of {self.seeds}" if arm not in self.ranked else str(self.seeds),
                number(results["reward"]),
                _span(results["interval"]),
                *(number(results["sets"][name]) for name in self.sets[1:]),
                number(results["kl"]),
                "-" if results["seconds"] is None else duration(results["seconds"]),
                "-" if results["peak_memory_gb"] is None else f"{results['peak_memory_gb']:.1f} GB",
            ]
            for arm, results in self.arms.items()
        ]
        return headers, rows

    def verdict(self) -> str:
        finding = self._finding()
        sentences = [f"On training data only: {finding}" if self.is_training_data else finding]
        if unranked := [arm for arm in self.arms if arm not in self.ranked]:
            sentences.append(f"Not ranked, for lack of a result on every seed: {', '.join(unranked)}.")
        if len(self.sets) > 1 and not self.is_training_data:
            sentences.append(f"The ranking is by the first held-out set, {self.sets[0]}.")
        if "reward" in self.by_sources and self._sources:
            sentences.append(
                f"The arms differ in `reward`, so only what they share counts: {', '.join(self._sources)}."
            )
        if "score" in self.by_sources:
            sentences.append("The arms differ in `score`, so the reward is the sources' weighted sum before it.")
        if not self.held_out:
            sentences.append(
                f"Without evaluation data, the reward is the training reward of the last {LAST_STEPS} steps."
            )
            if self.uneven:
                sentences.append("Held-out data, as from data.holdout, would measure all arms alike.")
        return " ".join(sentences)

    def _finding(self) -> str:
        if self.uneven:
            return f"No winner: the arms differ in {', '.join(self.uneven)}, so their rewards measure different things."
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

    def _uneven_measures(self, runs: Sequence[RunHistory], changed: Iterable[str]) -> list[str]:
        """The keys by which the arms are measured on other prompts, or on another scale."""
        deciding: tuple[str, ...] = MEASURE_KEYS if self.held_out else (*MEASURE_KEYS, *TRAINING_REWARD_KEYS)
        follows_training_data = not self.held_out or any(
            run.series("eval/left_out") or run.series("eval/is_training_data") or not run.config["data"]["eval"]
            for run in runs
        )
        if follows_training_data:
            deciding += ("data.train", "data.split", "data.config")
        if not self._sources:
            deciding += ("reward",)
        return [key for key in changed if key.startswith(deciding)]

    def _reward(self, run: RunHistory, prefix: str) -> float | None:
        weights = self._sources if self.by_sources and self._sources else {"mean": 1.0}
        means = {name: _final(run, prefix + name, self._steps) for name in weights}
        parts = [weights[name] * mean for name, mean in means.items() if mean is not None]
        return sum(parts) if parts else None

    def _arm_results(self, runs: Sequence[RunHistory]) -> Record:
        by_seed = {run.config["seed"]: self._reward(run, self._prefix) for run in runs}
        rewards = {seed: reward for seed, reward in by_seed.items() if reward is not None}
        sets = {name: mean_or_none(self._reward(run, f"eval/{name}/reward/") for run in runs) for name in self.sets}
        return {
            "reward": mean_or_none(rewards.values()),
            "interval": interval(list(rewards.values())),
            "rewards": rewards,
            "kl": mean_or_none(_final(run, "kl/mean") for run in runs),
            "seconds": mean_or_none(run.summary.get("seconds") for run in runs),
            "peak_memory_gb": mean_or_none(run.summary.get("peak_memory_gb") for run in runs),
        } | ({"sets": sets} if sets else {})


def _changed_keys(runs: Sequence[RunHistory]) -> list[str]:
    changed: list[str] = []
    for first, other in pairwise(run.config for run in runs):
        changed += changed_keys(first, other)
        changed += [f"eval.{name}" for name, value in other["eval"].items() if first["eval"][name] != value]
    return list(dict.fromkeys(changed))


def _shared_sources(runs: Sequence[RunHistory]) -> dict[str, float]:
    """The weight of each reward source that counts, and is the same in every run."""
    if not runs:
        return {}
    shared = {}
    for name, source in runs[0].config["reward"].items():
        alone = [{"reward": {name: run.config["reward"].get(name, {})}} for run in runs]
        if source["weight"] and not any(changed_keys(alone[0], other) for other in alone):
            shared[name] = source["weight"]
    return shared


def _final(run: RunHistory, key: str, steps: int = LAST_STEPS) -> float | None:
    return mean_or_none(list(run.series(key).values())[-steps:])


def _span(bounds: tuple[float, float] | None) -> str:
    return "-" if bounds is None else f"{number(bounds[0])} to {number(bounds[1])}"


def _gap(pair: Difference) -> str:
    bounds = "" if pair.interval is None else f", interval {_span(pair.interval)}"
    return f"it leads {pair.lower} by {number(pair.mean)}{bounds}"
