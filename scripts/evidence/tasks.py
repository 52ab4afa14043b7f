"""The experiment on a built-in task: a study of the four estimators, and their gradients at its start and middle."""

from dataclasses import dataclass
from pathlib import Path

from rlhf.config.study import DEFAULT_ALGOS
from rlhf.runs.folder import RunFolder

from .commands import Command, measure_gradients, warm_up_critic

ESTIMATORS = list(DEFAULT_ALGOS)
SEEDS = 3
CRITIC_LR = "critic.lr=1e-4"  # At the default rate, so short a run would leave the critic near its first guess of 0.
LAMBDA = "algo.estimator.lam=0.95"  # Below the default, so that PPO leans on its critic.


@dataclass(frozen=True)
class Task:
    keys: tuple[str, ...]
    steps: int
    gradient_keys: tuple[str, ...]

    @property
    def middle(self) -> int:
        return self.steps // 2

    def training(self, folder: Path) -> list[Command]:
        keys = [*self.keys, CRITIC_LR, LAMBDA, "eval.every=0", "checkpoint.every=0"]
        algos = f"compare.algos=[{','.join(ESTIMATORS)}]"
        study = ["compare", *keys, algos, f"train.steps={self.steps}", f"run.dir={folder / 'study'}"]
        return [
            warm_up_critic(keys, self.middle, folder / "critic"),
            # Only PPO's first seed needs checkpoints. The next command goes on with the same study.
            [*study, "compare.seeds=1", f"compare.arms.ppo.checkpoint.every={self.middle}"],
            [*study, f"compare.seeds={SEEDS}"],
        ]

    def measuring(self, folder: Path) -> dict[Path, Command]:
        """By the folder that each writes."""
        runs = {folder / "start": folder / "critic", folder / "middle": folder / "study/ppo-seed0"}
        return {
            output: measure_gradients(RunFolder(run).checkpoint(self.middle), (*self.gradient_keys, LAMBDA), output)
            for output, run in runs.items()
        }


# The reference runs for the KL's sake, and charges nothing.
KL_IS_ONLY_MEASURED = ("algo.kl.coef=1", "algo.kl.placement=none")

TASKS = {
    "sentiment": Task(("task=sentiment",), 30, ("gradients.batches=32", "rollout.prompts_per_step=24")),
    "arithmetic": Task(("task=arithmetic",), 16, ("gradients.batches=32",)),
    "guess": Task(("task=guess", *KL_IS_ONLY_MEASURED), 24, ("gradients.batches=32",)),
}
