"""The study's stages. `tune` and `screen` choose on the validation set, and the others report on the test set."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from rlhf.runs.folder import RunFolder
from rlhf.runs.logs import RunHistory, read_run
from rlhf.runs.records import read_object, write_record

from .tasks import CHAINS, INSTRUCTIONS, QUIZ, SHORT_QUIZ, Task
from .workers import Job, Workers

TUNING_SEED, SCREENING_SEED, FINAL_SEEDS = 0, 1, (2, 3, 4)
EVALUATIONS = 4
"""After training began. Tuning takes two."""

GRID = [(6, 8, 1.0), (6, 8, 0.6), (6, 8, 1.6), (12, 4, 1.0), (3, 8, 0.6)]
"""Prompts in a step, completions in a group, and the rate as a multiple of the task's."""

Arm = Sequence[str]
"""The methods that it adds to GRPO."""

METHODS = {
    "efficient": ("algo=efficient",),
    "epochs": ("train.epochs=2",),
    "betas": ("train.betas=[0.5,0.99]",),
    "adaptive": ("curriculum.name=adaptive", "curriculum.by={column}"),
    "hints": ("curriculum.hint_column=solution", "curriculum.by={column}"),
}
SCREENED = ("epochs", "betas", "adaptive", "hints")

GRPO: Arm = ()
WITH_HINTS: Arm = ("efficient", "hints")
TWO_PASSES: Arm = ("epochs", "betas")
FINALS: Mapping[Task, Sequence[Arm]] = {
    QUIZ: [GRPO],
    SHORT_QUIZ: [GRPO, ["efficient"]],
    CHAINS: [GRPO, WITH_HINTS],
    INSTRUCTIONS: [GRPO],
}
"""Without hints, the preset is GRPO until a row comes round again, which it does only in the short quiz."""
SHARES: Mapping[Task, Sequence[Arm]] = {
    QUIZ: [["adaptive"], TWO_PASSES],
    CHAINS: [["hints"], [*TWO_PASSES, "hints"]],
    INSTRUCTIONS: [TWO_PASSES],
}
"""Further arms for the final seeds: the preset's parts, and what looked best in screening."""

SFT = (
    "data.completion_column=solution",
    "data.ignore_columns=[answer]",
    "train.lr=1e-4",
    "train.schedule=linear",
    "train.precision=bf16",
)
SFT_BATCH = 16


def name_of(arm: Arm) -> str:
    return "+".join(arm) or "grpo"


def mean_score(run: RunHistory) -> float:
    """Over the evaluations after training began."""
    return fmean(list(run.series("eval/reward/mean").values())[1:])


@dataclass
class Study:
    folder: Path
    tasks: Sequence[Task]
    model: str
    completions: int
    """In a whole run."""
    further_keys: Sequence[str]
    workers: Workers

    def tune(self) -> None:
        """Finds each task's batch and rate: those with which GRPO scores most, halfway and at the end."""
        tuned = read_object(self._tuned_file)
        tasks = [task for task in self.tasks if task.name not in tuned]
        grids = {task: [(*shape, task.lr * factor) for *shape, factor in GRID] for task in tasks}
        jobs = {(task, point): self._tuning_job(task, point) for task in grids for point in grids[task]}
        self.workers.run_all(list(jobs.values()))
        scores = {place: mean_score(read_run(job.folder)) for place, job in jobs.items()}
        best = {task.name: max(grids[task], key=lambda point: scores[task, point]) for task in grids}
        write_record(self._tuned_file, tuned | best)

    def screen(self) -> None:
        """Each method by itself."""
        runs = [(task, arm) for task in self.tasks for arm in (GRPO, *([method] for method in SCREENED))]
        self.workers.run([self._screening_job(task, arm) for task, arm in runs if "hints" not in arm or task is CHAINS])

    def final(self) -> None:
        self._train_final(FINALS)

    def control(self) -> None:
        """Supervised training on as many solutions as a run has groups, and then GRPO."""
        if CHAINS not in self.tasks:
            return
        self.workers.run(list(map(self._sft_job, FINAL_SEEDS)))
        self.workers.run(list(map(self._after_sft_job, FINAL_SEEDS)))

    def shares(self) -> None:
        self._train_final(SHARES)

    def sentiment(self) -> None:
        """The demo as it stands. One seed is enough to see that the preset repeats GRPO there."""
        jobs = [self._demo_job(arm, seed) for arm in (GRPO, TWO_PASSES) for seed in FINAL_SEEDS]
        self.workers.run([*jobs, self._demo_job(["efficient"], FINAL_SEEDS[0])])

    def final_job(self, task: Task, arm: Arm, seed: int, evaluations: int = EVALUATIONS) -> Job:
        keys = self._keys(task, "test", self._tuned(task), arm, seed, evaluations)
        return Job(self._final_folder(task.label, name_of(arm), seed), tuple(keys))

    def _train_final(self, arms: Mapping[Task, Sequence[Arm]]) -> None:
        """Task by task, so that a study that is cut short has whole comparisons."""
        chosen = {task.name for task in self.tasks}
        runs = [(task, arm) for task in arms if task.name in chosen for arm in arms[task]]
        self.workers.run([self.final_job(task, arm, seed) for task, arm in runs for seed in FINAL_SEEDS])

    def _after_sft_job(self, seed: int) -> Job:
        keys = (*self.final_job(CHAINS, GRPO, seed).keys, f"model.name={RunFolder(self._sft_job(seed).folder).model}")
        return Job(self._final_folder(CHAINS.label, "sft+grpo", seed), keys)

    def _demo_job(self, arm: Arm, seed: int) -> Job:
        methods = [key for method in arm for key in METHODS[method]]
        keys = ("task=sentiment", "algo=grpo", f"seed={seed}", "eval.every=5", *methods, *self.further_keys)
        return Job(self._final_folder("sentiment", name_of(arm), seed), keys)

    def _final_folder(self, task: str, arm: str, seed: int) -> Path:
        return self.folder / f"final/{task}/{arm}-seed{seed}"

    def _tuning_job(self, task: Task, point: Sequence[float]) -> Job:
        keys = self._keys(task, "validation", point, GRPO, TUNING_SEED, evaluations=2)
        return Job(self.folder / "tune" / task.name / "{}x{}-{:.2g}".format(*point), tuple(keys))

    def _screening_job(self, task: Task, arm: Arm) -> Job:
        keys = self._keys(task, "validation", self._tuned(task), arm, SCREENING_SEED, evaluations=2)
        return Job(self.folder / "screen" / task.name / name_of(arm), tuple(keys))

    def _sft_job(self, seed: int) -> Job:
        steps = math.ceil(self.completions / self._tuned(CHAINS)[1] / SFT_BATCH)
        data = f"data.train={CHAINS.file(self.folder, 'train')}"
        size = (f"train.batch_size={SFT_BATCH}", f"train.steps={steps}")
        return Job(
            self.folder / f"sft/seed{seed}", (f"model.name={self.model}", f"seed={seed}", data, *size, *SFT), "sft"
        )

    def _keys(self, task: Task, split: str, point: Sequence[float], arm: Arm, seed: int, evaluations: int) -> list[str]:
        prompts, group, lr = point
        steps = round(self.completions / (prompts * group))
        return [
            f"model.name={self.model}",
            f"seed={seed}",
            *task.keys(self.folder, split),
            f"rollout.prompts_per_step={prompts}",
            f"rollout.group_size={group}",
            f"train.lr={lr:.2g}",
            f"train.steps={steps}",
            f"eval.every={math.ceil(steps / evaluations)}",
            *(key.format(column=task.column) for method in arm for key in METHODS[method]),
            *self.further_keys,
        ]

    @property
    def _tuned_file(self) -> Path:
        return self.folder / "tuned.json"

    def _tuned(self, task: Task) -> Sequence[float]:
        if point := read_object(self._tuned_file).get(task.name):
            return point
        raise SystemExit(f"{self._tuned_file} has nothing for {task.name}. Run the stage `tune` first.")
