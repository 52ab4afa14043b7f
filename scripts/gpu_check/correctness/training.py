"""Whole runs of the `rlhf` command: they must learn, and go on from a checkpoint as if nothing had happened."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
from safetensors.torch import load_file
from torch import Tensor

from rlhf.runs.folder import RunFolder
from rlhf.runs.logs import Run
from scripts.gpu_check.harness.context import CheckContext
from scripts.gpu_check.models import save_model
from scripts.gpu_check.runs import base_settings, command, random_prompts, train


def _settings(check: CheckContext, model: str, steps: int, has_critic: bool) -> list[str]:
    """A short task at a high rate. How the run uses the GPU is left to the defaults."""
    prompts, group_size, tokens, lr = (1, 8, 2, 2e-2) if check.tiny else (4, 16, 3, 1e-4)
    return [
        *base_settings(check, model, random_prompts(prompts, longest=4)),
        f"rollout.group_size={group_size}",
        f"rollout.max_new_tokens={tokens}",
        f"train.steps={steps}",
        f"train.lr={lr}",
        *([f"critic.lr={lr / 10}"] if has_critic else []),
        "algo.kl.coef=0.001",
    ]


def learning(check: CheckContext, shape: str = "learner", settings: Sequence[str] = ()) -> None:
    own = _settings(check, save_model(check, shape), steps=8 if check.tiny else 30, has_critic="algo=ppo" in settings)
    run = train(check.folder / "run", [*own, *settings])
    first, last = run.metrics[0], run.metrics[-1]
    reward = fmean(step["reward/wanted"] for step in run.metrics[-2:])
    gap = max(step["policy/logprob_gap"] for step in run.metrics)
    check.note(
        f"Reward {first['reward/wanted']:.2f} -> {reward:.2f}, KL {first['kl/mean']:.3f} -> {last['kl/mean']:.2f}, "
        f"largest gap {gap:.2f}"
    )
    record = RunFolder(run.folder).record()
    check.expect((record["device"], record["sampler"]) == ("cuda", "engine"), "the engine, on the GPU")
    check.expect(reward > 0.5, "the reward to rise from chance, 0.25, past 0.5")
    check.expect(abs(first["kl/mean"]) < 0.1 < last["kl/mean"], "a KL that starts at 0 and grows")
    check.expect(gap < 0.5, "a sampler that follows the trainer")
    check.expect(last["policy/skipped_updates"] == 0, "no skipped update")


def offloading(check: CheckContext) -> None:
    """The reference and a reward model come to the device for each use, and activations are computed again."""
    settings = [
        f"reward.model.name={save_model(check, 'learner', scorer=True)}",
        "reward.model.weight=0.01",
        "train.offload_frozen=true",
        "train.activation_checkpointing=true",
    ]
    learning(check, settings=settings)


def resuming(check: CheckContext) -> None:
    """A GPU's sums vary, so the match is not exact."""
    model = save_model(check, "learner")
    settings = [*_settings(check, model, steps=3, has_critic=True), "algo=ppo", "checkpoint.every=2"]
    unbroken = train(check.folder / "unbroken", settings)

    # What a kill would have left, had it come just before step 3's checkpoint.
    killed = RunFolder(Path(shutil.copytree(unbroken.folder, check.folder / "killed")))
    shutil.rmtree(killed.checkpoint(3))
    shutil.rmtree(killed.model)
    killed.summary_file.unlink()
    command("resume", str(killed.path))

    steps = list(zip(unbroken.metrics, Run(killed.path).metrics, strict=True))
    start, wanted, found = map(_weights, (Path(model), RunFolder(unbroken.folder).model, killed.model))
    error = float((found - wanted).norm() / (wanted - start).norm())
    check.note(f"The weights differ by {error:.1e} of the distance that they moved")
    repeated = [was["step"] for was, now in steps if was["time/step"] != now["time/step"]]
    check.expect(repeated == [3], "only step 3 to be run again")
    check.expect(all(was["reward/mean"] == now["reward/mean"] for was, now in steps), "the same rewards")
    check.expect(error < 0.05, "the same weights")


def _weights(folder: Path) -> Tensor:
    weights = load_file(folder / "model.safetensors")
    return torch.cat([weights[name].flatten() for name in sorted(weights)]).double()
