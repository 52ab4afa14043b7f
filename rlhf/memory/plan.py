"""Before any weights load: whether a run fits, the micro-batch that suits the device, and what to change if not."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from statistics import fmean
from typing import Any

import torch

from rlhf.config.rewards import ModelSource
from rlhf.config.schema import StageConfig, TrainConfig
from rlhf.data.prompts import PromptSet
from rlhf.errors import UserError
from rlhf.memory.estimate import Job, Work
from rlhf.models.footprint import Footprint
from rlhf.models.loading import Source
from rlhf.models.packing import shared_length
from rlhf.runtime.capacity import memory_capacity
from rlhf.runtime.runtime import CPU_MICRO_BATCH_TOKENS, Runtime
from rlhf.training.setup import Prompts

logger = logging.getLogger(__name__)

SAMPLED_PROMPTS = 256
CLOSE = 0.9
"""The estimate is rough, so past this share of the memory a run may or may not fit."""
GPU_SHARE = 0.75
"""What a micro-batch that we choose may fill. A larger one gains little speed."""
GPU_BUDGETS = (16384, 8192, 4096, 2048, 1024, 512)
CPU_BUDGETS = (CPU_MICRO_BATCH_TOKENS, 1024, 512, 256)


def plan_memory(config: TrainConfig, runtime: Runtime, prompts: Prompts) -> None:
    """Sets `runtime.micro_batch_tokens`, and speaks up if the run may not fit. Every process calls this together."""
    _act_on(size_up(config, runtime, prompts), config, runtime)


def plan_supervised_memory(config: StageConfig, runtime: Runtime, longest: int, scorer: bool) -> None:
    """The same for `sft` and `rm`. `longest` counts the tokens of one sequence; a pair has two."""
    rows = getattr(config.train, "batch_size", 1)
    work = Work(rows, 1, prompt_tokens=0, longest_prompt=0, new_tokens=longest * (1 + scorer), is_sampled=False)

    def describe(capacity: float) -> Job:
        return _job(config, runtime, capacity, Footprint.of(Source.of(config.model), scorer=scorer), work)

    _act_on(_settle(describe, config, runtime), config, runtime)


def size_up(config: TrainConfig, runtime: Runtime, prompts: Prompts) -> Job | None:
    """Sets `runtime.micro_batch_tokens`. None for a model whose sizes cannot be read."""
    assert prompts.data.train is not None
    ids, rollout, source = first_prompts(prompts.data.train), config.rollout, Source.of(config.model)
    lengths = [len(prompt) for prompt in ids]
    sizes = (round(fmean(lengths)), max(lengths), rollout.max_new_tokens, shared_length(min(ids), max(ids)))
    work = Work(rollout.prompts_per_step, rollout.group_size, *sizes, config.train.minibatches)
    critic = (
        replace(source, key="critic.name", name=config.critic.name, revision=None) if config.critic.name else source
    )
    reward_models = [
        Source(f"reward.{name}.name", reward.name, reward.revision, reward.trust_remote_code)
        for name, reward in config.reward.items()
        if isinstance(reward, ModelSource)
    ]

    def describe(capacity: float) -> Job:
        return replace(
            _job(config, runtime, capacity, Footprint.of(source), work),
            cache_tokens=rollout.cache_tokens,
            has_reference=config.algo.kl.coef > 0,
            critic=Footprint.of(critic, scorer=True) if config.algo.estimator.needs_critic else None,
            reward_weights=tuple(Footprint.of(model, scorer=True).weights for model in reward_models),
        )

    return _settle(describe, config, runtime)


def first_prompts(prompts: PromptSet) -> list[list[int]]:
    """The tokens of those that training will draw first."""
    return [prompt.ids for prompt in prompts.draw(0, min(len(prompts), SAMPLED_PROMPTS))]


def _job(config: StageConfig, runtime: Runtime, capacity: float, model: Footprint, work: Work) -> Job:
    return Job(
        model,
        work,
        is_gpu=runtime.device.type == "cuda",
        capacity=capacity,
        processes=runtime.processes.count,
        micro_batch_tokens=runtime.micro_batch_tokens,
        precision="fp32" if runtime.dtype == torch.float32 else "bf16",  # fp16 takes the same room.
        sharding="fsdp2" if runtime.sharded else "ddp",
        optimizer=config.train.optimizer,
        offload_frozen=runtime.offload_frozen,
        activation_checkpointing=config.train.activation_checkpointing,
        fast_path=config.model.fast_path,
        compile=runtime.compiles(config.model.compile),
        rank=config.model.lora.rank,
        targets=config.model.lora.targets,
    )


def _settle(describe: Callable[[float], Job], config: StageConfig, runtime: Runtime) -> Job | None:
    """The processes share the smallest capacity among them, and so decide alike."""
    capacity = min(runtime.processes.gather(memory_capacity(runtime.device)))
    try:
        job = describe(capacity)
    except UserError:
        raise
    except Exception as error:  # An architecture that we have not seen can fail in any way, and may yet train.
        logger.info("There is no estimate of memory for this model (%s).", type(error).__name__)
        return None
    if config.train.micro_batch_tokens is None:
        job = with_best_budget(job)
        runtime.micro_batch_tokens = job.micro_batch_tokens
    runtime.recomputes_mlp = job.recomputes_mlp
    return job


def _budgets(job: Job) -> tuple[int, ...]:
    """Every micro-batch repeats the start that all prompts share, so a CPU's small one gets room for it on top."""
    if job.is_gpu:
        return GPU_BUDGETS
    shared = job.work.shared_tokens if job.fast_path else 0
    return (CPU_MICRO_BATCH_TOKENS + shared, *CPU_BUDGETS) if shared else CPU_BUDGETS


def with_best_budget(job: Job) -> Job:
    """The largest micro-batch that leaves room, or failing that the largest that is hardly worse than the smallest."""
    options = [replace(job, micro_batch_tokens=tokens) for tokens in _budgets(job)]
    least = options[-1].estimate().peak
    limit = max(job.capacity * (GPU_SHARE if job.is_gpu else CLOSE), min(least * 1.02, job.capacity), least)
    return next(option for option in options if option.estimate().peak <= limit)


def may_refuse(runtime: Runtime) -> bool:
    """The estimate has been held to measured peaks on a CPU only. Elsewhere it just warns."""
    return runtime.device.type == "cpu"


def _act_on(job: Job | None, config: StageConfig, runtime: Runtime) -> None:
    if job is None or not config.train.check_memory or not (message := shortage(job)):
        return
    if may_refuse(runtime) and job.estimate().peak > job.capacity:
        raise UserError(f"{message}\nThis is an estimate. To try anyway, add train.check_memory=false.")
    if os.environ.get("RANK", "0") == "0":
        logger.warning(message)


def shortage(job: Job) -> str | None:
    """What to tell the user if the memory is too little, or barely enough."""
    peak = job.estimate().peak
    if peak <= job.capacity * CLOSE:
        return None
    where = "GPU memory" if job.is_gpu else "memory"
    each = " in each process" if job.processes > 1 else ""
    verdict = "will not fit" if peak > job.capacity and not job.is_gpu else "may not fit"
    problem = f"This run {verdict}: it needs about {gigabytes(peak)} of {where}{each}, of {gigabytes(job.capacity)}."
    if not (overrides := overrides_that_fit(job)):
        shorter = ", a lower rollout.max_new_tokens or data.max_prompt_tokens" if job.work.is_sampled else ""
        return f"{problem} No memory setting is enough. Try a smaller model.name{shorter}, or more or larger GPUs."
    typed = " ".join(f"{key}={str(value).lower()}" for key, value in overrides.items())
    return f"{problem} With these it needs about {gigabytes(overridden(job, overrides).estimate().peak)}:\n  {typed}"


def overrides_that_fit(job: Job) -> dict[str, Any] | None:
    """The mildest set: a later saving is used only if all the earlier ones together are not enough."""
    savings = _savings(job)
    for share in (CLOSE, 1.0):
        for values in product(*([None, *savings[key]] for key in reversed(savings))):
            overrides = {key: value for key, value in zip(savings, reversed(values), strict=True) if value is not None}
            changed = overridden(job, overrides)
            is_allowed = (changed.optimizer, changed.sharding) != ("adamw_8bit", "fsdp2")
            if is_allowed and changed.estimate().peak <= job.capacity * share:
                return overrides
    return None


def _savings(job: Job) -> dict[str, list[Any]]:
    """From what only costs time to what changes the experiment."""
    sequence = job.work.longest_prompt + job.work.new_tokens
    return {
        "train.micro_batch_tokens": [tokens for tokens in _budgets(job) if tokens < job.micro_batch_tokens],
        "rollout.cache_tokens": [32 * sequence, 8 * sequence] if job.work.is_sampled else [],
        "train.activation_checkpointing": [True],
        "train.offload_frozen": [True],
        "train.sharding": ["fsdp2"],
        "train.optimizer": ["adamw_8bit"],
        "model.lora.rank": [] if job.rank else [16],
        "train.precision": [] if job.is_gpu else ["bf16"],
    }


def overridden(job: Job, overrides: dict[str, Any]) -> Job:
    return replace(job, **{key.rpartition(".")[2]: value for key, value in overrides.items()})


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
