"""The 0.5B step on TRL's `GRPOTrainer`, sampling through transformers."""

import importlib.util
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

from rlhf.runtime.peak_memory import peak_memory_gb, reset_peak_memory
from scripts.gpu_check.speed import GROUP_SIZE, WORKLOADS, speed
from scripts.gpu_check.workshop import Workshop, require, wanted_tokens

WORKLOAD = "0.5B"
TARGET = 6
STEPS = 2
TUNED = {"per_device_train_batch_size": 32, "gradient_checkpointing": False}


def trl_default(shop: Workshop) -> str:
    return _beside_trl(shop, {}, TARGET)


def trl_tuned(shop: Workshop) -> str:
    return _beside_trl(shop, {} if shop.tiny else TUNED, 1)


def _beside_trl(shop: Workshop, settings: dict[str, Any], target: float) -> str:
    if not importlib.util.find_spec("trl"):
        return "not run, since TRL is not installed"
    if WORKLOAD not in shop.step_seconds:
        speed(shop, WORKLOAD)
    reset_peak_memory(shop.device)
    seconds = _step_seconds(shop, settings)
    ratio = seconds / shop.step_seconds[WORKLOAD]
    return require(
        {f"{target} times TRL's speed": shop.tiny or ratio >= target},
        f"{seconds:.1f} s a step, peak {peak_memory_gb(shop.device):.1f} GB; ours is {ratio:.1f} times as fast",
    )


def _step_seconds(shop: Workshop, settings: dict[str, Any]) -> float:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from scripts.bench.peer import StepClock

    ours, rows = WORKLOADS[WORKLOAD].on(shop)
    settings = {"per_device_train_batch_size": 8} | settings
    config = GRPOConfig(
        output_dir=ours.run.dir,
        max_steps=STEPS,
        num_generations=GROUP_SIZE,
        max_completion_length=ours.rollout.max_new_tokens,
        gradient_accumulation_steps=len(rows) * GROUP_SIZE // settings["per_device_train_batch_size"],
        beta=ours.algo.kl.coef,
        use_cpu=shop.tiny,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    clock, data = StepClock(), Dataset.from_dict({"prompt": rows})
    with redirect_stdout(StringIO()):
        GRPOTrainer(ours.model.name, wanted_tokens, config, data, callbacks=[clock]).train()
    return clock.seconds[-1]
