"""Running out of memory. A series of passes is run again in less, and a phase of a step says what to lower."""

import gc
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, TypeVar

import torch

from rlhf.errors import TrainingError
from rlhf.runtime.allocator import release_cached_memory
from rlhf.runtime.runtime import Runtime

logger = logging.getLogger(__name__)

LESS_FOR_WEIGHTS = "model.lora.rank=16, or train.sharding=fsdp2 on several GPUs"
T = TypeVar("T")
REMEDIES = {
    "loading": f"Try train.offload_frozen=true, {LESS_FOR_WEIGHTS}",
    "rollout": "Lower rollout.cache_tokens, train.micro_batch_tokens or rollout.max_new_tokens",
    "reward": "Lower train.micro_batch_tokens or the reward model's max_tokens, or try train.offload_frozen=true",
    "forward": "Lower train.micro_batch_tokens or data.max_prompt_tokens",
    "update": "Lower train.micro_batch_tokens, or try train.activation_checkpointing=true, "
    f"train.optimizer=adamw_8bit, {LESS_FOR_WEIGHTS}",
    "eval": "Lower rollout.cache_tokens, train.micro_batch_tokens or eval.max_prompts",
}


class Pass(Protocol):
    @property
    def filler(self) -> bool: ...

    @property
    def divisible_tokens(self) -> int: ...


P = TypeVar("P", bound=Pass)


class Checkpointing:
    """One model's activation checkpointing, which can be turned on in the middle of a run."""

    def __init__(self, wrap_layers: Callable[[], None], *, is_forbidden: bool) -> None:
        self._wrap_layers = wrap_layers
        self.is_forbidden = is_forbidden
        self.is_on = False

    def turn_on(self) -> None:
        self._wrap_layers()
        self.is_on = True


def is_out_of_memory(error: Exception) -> bool:
    """A GPU raises its own type, and a CPU a RuntimeError from the allocator."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    words = ("allocate memory", "out of memory", "bad_alloc")
    return isinstance(error, RuntimeError) and any(word in str(error) for word in words)


def run_passes(
    cut: Callable[[], Sequence[P]],
    run: Callable[[P], T],
    runtime: Runtime,
    *,
    name: str,
    undo: Callable[[], object] = lambda: None,
    checkpointing: Checkpointing | None = None,
) -> list[tuple[P, T]]:
    """This process's micro-batches, each with its result. Every process calls this together.

    `cut` makes micro-batches of `runtime.micro_batch_tokens`. `undo` drops whatever `run` has added up so far.
    `run` must join no collective, unless the models are sharded. `name` says in messages what the passes are for.
    """
    if runtime.sharded:  # Every layer is a collective, in which the other processes would be left waiting.
        return [(batch, run(batch)) for batch in cut()]
    while True:
        results, failed = _attempt(cut(), run)
        if failed is not None:  # First, since agreeing takes a little of the device's memory too.
            gc.collect()
            release_cached_memory(runtime.device)
        failures = [tokens for tokens in runtime.processes.gather(failed) if tokens is not None]
        if not failures:
            return results
        results.clear()
        undo()
        change = _shrink(min(failures), runtime, checkpointing)
        if change is None:
            advice = _advice(min(failures), checkpointing)
            runtime.processes.raise_on_all(TrainingError(f"Out of memory in {name}. {advice}"))
        if runtime.processes.is_main:
            logger.warning("Out of memory in %s. Trying again, and going on, with %s.", name, change)


def _attempt(batches: Sequence[P], run: Callable[[P], T]) -> tuple[list[tuple[P, T]], int | None]:
    """The results, or the `divisible_tokens` of the pass that failed. The error would keep that pass's tensors."""
    results = []
    for batch in batches:
        try:
            results.append((batch, run(batch)))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return [], batch.divisible_tokens
    return results, None


def _shrink(divisible_tokens: int, runtime: Runtime, checkpointing: Checkpointing | None) -> str | None:
    """Makes the mildest change that can help the pass, and describes it."""
    half = min(divisible_tokens, runtime.micro_batch_tokens) // 2
    if half and not runtime.user_set_micro_batch:
        runtime.micro_batch_tokens = half
        return f"micro-batches of {half} tokens"
    if checkpointing and not checkpointing.is_on and not checkpointing.is_forbidden:
        checkpointing.turn_on()
        return "activation checkpointing"
    return None


def _advice(divisible_tokens: int, checkpointing: Checkpointing | None) -> str:
    if divisible_tokens:
        return f"Set train.micro_batch_tokens below {divisible_tokens}, or to null, which lets the run lower it."
    cause = "A single sequence does not fit"
    if checkpointing and not checkpointing.is_on:
        return f"{cause}. Set train.activation_checkpointing=true."
    if checkpointing:
        cause += ", even with activation checkpointing"
    return (
        f"{cause}. Lower the limits on length, such as rollout.max_new_tokens or data.max_tokens, or try "
        f"train.offload_frozen=true, train.optimizer=adamw_8bit, {LESS_FOR_WEIGHTS}."
    )


class Phases:
    """Times the phases of a step, and names the one that runs out of memory."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise TrainingError(f"Out of memory in the {name} phase. {REMEDIES[name]}.") from error
            raise
        self.seconds[f"time/{name}"] += time.perf_counter() - start
