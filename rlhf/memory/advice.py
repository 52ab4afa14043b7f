"""What to tell a user whose run may not fit: the mildest settings with which it would."""

from dataclasses import replace
from itertools import product

from rlhf.memory.estimate import RunShape
from rlhf.memory.samplers import sampling_estimate, too_large_to_sample
from rlhf.runtime.runtime import CPU_MICRO_BATCH_TOKENS

Setting = int | bool | str

CLOSE = 0.9
"""The estimate is rough, so past this share of the memory a run may or may not fit."""
GPU_MICRO_BATCHES = (16384, 8192, 4096, 2048, 1024, 512)
CPU_MICRO_BATCHES = (CPU_MICRO_BATCH_TOKENS, 1024, 512, 256)


def micro_batch_sizes(run: RunShape) -> tuple[int, ...]:
    """Every micro-batch repeats the start that all prompts share, so a CPU's small one gets room for it on top."""
    if run.is_gpu:
        return GPU_MICRO_BATCHES
    shared = run.step.shared_tokens if run.fast_path else 0
    return (CPU_MICRO_BATCH_TOKENS + shared, *CPU_MICRO_BATCHES) if shared else CPU_MICRO_BATCHES


def peak_bytes(run: RunShape) -> float:
    """Of the kind of process that needs most."""
    return max(run.estimate().peak, sampling_estimate(run).peak if run.sampling_processes else 0)


def shortage(run: RunShape) -> str | None:
    """What to tell the user if the memory is too little, or barely enough."""
    peak = peak_bytes(run)
    if peak <= run.capacity * CLOSE:
        return None
    where = "GPU memory" if run.is_gpu else "memory"
    each = " in each process" if run.processes > 1 else ""
    if run.sampling_processes:
        each = f" in each process that {'trains' if peak == run.estimate().peak else 'samples'}"
    verdict = "will not fit" if peak > run.capacity and not (run.is_gpu or run.step.is_open_ended) else "may not fit"
    problem = f"This run {verdict}: it needs about {gigabytes(peak)} of {where}{each}, of {gigabytes(run.capacity)}."
    if run.step.has_environment:
        problem += f" That is if episodes reach {run.step.new_tokens} tokens, which env.max_tokens can lower."
    if way_to_sample := too_large_to_sample(run):
        problem += f" {way_to_sample}"
    if not (overrides := overrides_that_fit(run)):
        shorter = ", a lower rollout.max_new_tokens or data.max_prompt_tokens" if run.step.is_sampled else ""
        none = "No other" if way_to_sample else "No"
        return f"{problem} {none} memory setting is enough. Try a smaller model.name{shorter}, or more or larger GPUs."
    typed = " ".join(f"{key}={str(value).lower()}" for key, value in overrides.items())
    instead = "Or, with" if way_to_sample else "With"
    return f"{problem} {instead} these it needs about {gigabytes(peak_bytes(overridden(run, overrides)))}:\n  {typed}"


def overrides_that_fit(run: RunShape) -> dict[str, Setting] | None:
    """The mildest set: a later saving is used only if all the earlier ones together are not enough."""
    savings = _savings(run)
    for share in (CLOSE, 1.0):
        for values in product(*([None, *savings[key]] for key in reversed(savings))):
            overrides = {key: value for key, value in zip(savings, reversed(values), strict=True) if value is not None}
            changed = overridden(run, overrides)
            if _is_allowed(changed) and peak_bytes(changed) <= run.capacity * share:
                return overrides
    return None


def _is_allowed(run: RunShape) -> bool:
    if run.quantize and not run.rank:
        return False
    return run.sharding != "fsdp2" or not (run.quantize or run.optimizer == "adamw_8bit")


def _savings(run: RunShape) -> dict[str, list[Setting]]:
    """From what only costs time to what changes the experiment."""
    sequence = run.step.longest_prompt + run.step.new_tokens
    return {
        "train.micro_batch_tokens": [tokens for tokens in micro_batch_sizes(run) if tokens < run.micro_batch_tokens],
        "rollout.cache_tokens": [32 * sequence, 8 * sequence] if run.step.is_sampled else [],
        "train.activation_checkpointing": [True],
        "train.offload_frozen": [True],
        "train.sharding": ["fsdp2"],
        "train.optimizer": ["adamw_8bit"],
        "model.lora.rank": [] if run.rank else [16],
        "train.precision": [] if run.is_gpu else ["bf16"],
        "model.quantize": [] if run.quantize else ["4bit"],
    }


def overridden(run: RunShape, overrides: dict[str, Setting]) -> RunShape:
    changes = {key.rpartition(".")[2]: value for key, value in overrides.items()}
    return replace(run, **changes)  # type: ignore[arg-type]


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
