"""Whole runs: they must learn, and go on from a checkpoint as if nothing had happened."""

import shutil
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from rlhf.config.schema import RunConfig
from rlhf.models.loading import Source, load_language_model
from scripts.gpu_check.workshop import Workshop, peak_gb, random_prompts, require, train


def _settings(shop: Workshop) -> dict[str, Any]:
    lr = 2e-2 if shop.tiny else 1e-4
    return {
        "rollout": {"prompts_per_step": 4, "group_size": 16, "max_new_tokens": 3},
        "train.steps": 6 if shop.tiny else 20,
        "train.lr": lr,
        "critic.lr": lr / 10,
        "algo.kl.coef": 0.001,
        "model.compile": False,
    }


def learning(shop: Workshop, algo: str = "grpo", settings: dict[str, Any] | None = None) -> str:
    config = shop.config("learner", _settings(shop) | (settings or {}), algo)
    run = train(config, random_prompts(4, longest=8))
    first, last = run.metrics[0], run.metrics[-1]
    reward = fmean(step["reward/wanted"] for step in run.metrics[-2:])
    gap = max(step["policy/logprob_gap"] for step in run.metrics)
    conditions = {
        "the reward to rise from chance, 0.25, past 0.5": reward > 0.5,
        "a KL that starts at 0 and grows": abs(first["kl/mean"]) < 0.1 < last["kl/mean"],
        "a sampler that follows the trainer": gap < 0.5,
        "no skipped update": last["policy/skipped_updates"] == 0,
    }
    return require(
        conditions,
        f"reward {first['reward/wanted']:.2f} -> {reward:.2f}, KL {first['kl/mean']:.2f} -> {last['kl/mean']:.2f}, "
        f"largest gap {gap:.2f}, peak {peak_gb(run):.1f} GB",
    )


def offloading(shop: Workshop) -> str:
    """The reference and a reward model come to the device for each use, and activations are computed again."""
    settings = {
        "reward.model": {"name": shop.model("learner", scorer=True), "weight": 0.01},
        "train.offload_frozen": True,
        "train.activation_checkpointing": True,
    }
    return learning(shop, settings=settings)


def resuming(shop: Workshop) -> str:
    """A copy of the folder during step 3 is what a kill would leave. A GPU's sums vary, so the match is not exact."""
    config = shop.config("learner", _settings(shop) | {"train.steps": 3, "checkpoint.every": 2}, "ppo")
    copy = RunConfig(f"{config.run.dir}-killed")

    def kill(step: int, _: dict[str, Any]) -> None:
        if step == 3:
            shutil.copytree(str(config.run.dir), str(copy.dir))

    rows, steps = random_prompts(4, longest=8), []
    unbroken = train(config, rows, [kill])
    resumed = train(replace(config, run=copy), rows, [lambda step, _: steps.append(step)])
    start, wanted, found = map(_weights, (config.model.name, unbroken.folder / "model", resumed.folder / "model"))
    error = float((found - wanted).norm() / (wanted - start).norm())
    conditions = {
        "only step 3 to be run again": steps == [3],
        "the same rewards": len({tuple(step["reward/mean"] for step in run.metrics) for run in (unbroken, resumed)})
        == 1,
        "the same weights": error < 0.05,
    }
    return require(conditions, f"the weights differ by {error:.1e} of the distance that they moved")


def _weights(folder: Any) -> Tensor:
    model = load_language_model(Source("model.name", str(folder)), torch.float32)
    return torch.cat([weight.detach().flatten() for weight in model.parameters()]).double()
