"""The two ways in which a check trains: through the `rlhf` command, or from Python with an eye on each step."""

import json
import random
import string
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import rlhf
from rlhf.cli.main import main
from rlhf.runs.logs import Run
from rlhf.types import Metrics
from scripts.gpu_check.harness.context import CheckContext


class _LastStep(BaseException):
    """Not an `Exception`, after which the run would save a checkpoint."""


def random_prompts(count: int, longest: int) -> list[str]:
    """A letter is a token. Lengths run from half of `longest` up to it."""
    rng = random.Random(0)
    return ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(longest // 2, longest))) for _ in range(count)]


def base_settings(check: CheckContext, model: str, prompts: list[str]) -> list[str]:
    """Only what a run cannot do without. A step takes all of the prompts."""
    data = check.folder / "prompts.jsonl"
    data.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return [
        f"model.name={model}",
        f"data.train={data}",
        "data.chat=false",
        "reward.wanted.path=scripts.gpu_check.reward:wanted_tokens",
        f"rollout.prompts_per_step={len(prompts)}",
    ]


def command(*arguments: str) -> None:
    """In this process, which has the simulated GPU under --tiny and hears the trainer's warnings."""
    if code := main(arguments):
        raise RuntimeError(f"`rlhf {arguments[0]}` ended with code {code}")


def train(folder: Path, settings: Sequence[str]) -> Run:
    command("train", *settings, f"run.dir={folder}")
    return Run(folder)


def watch(folder: Path, settings: Sequence[str], steps: int, after_step: Callable[[int, Metrics], object]) -> Run:
    """Leaves the run after its last step, with no checkpoint and no export, which take minutes for a large model."""

    def callback(step: int, metrics: Metrics) -> None:
        after_step(step, metrics)
        if step == steps:
            raise _LastStep

    with suppress(_LastStep):
        rlhf.train([*settings, f"train.steps={steps}", f"run.dir={folder}"], callbacks=callback)
    return Run(folder)
