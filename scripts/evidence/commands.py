"""Arguments of `rlhf` that several experiments share."""

from collections.abc import Sequence
from pathlib import Path

Command = list[str]


def warm_up_critic(keys: Sequence[str], steps: int, run: Path) -> Command:
    """Its checkpoint of step `steps` holds the starting model, with a critic for PPO to be measured with."""
    warm_up = ["algo=ppo", f"critic.warmup_steps={steps}", f"checkpoint.every={steps}", "data.eval=null"]
    # One step more, since a run that never changes the model counts as failed.
    return ["train", *keys, *warm_up, f"train.steps={steps + 1}", f"run.dir={run}"]


def measure_gradients(checkpoint: Path, keys: Sequence[str], output: Path) -> Command:
    return ["gradients", str(checkpoint), "gradients.group_sizes=[]", *keys, f"run.dir={output}"]
