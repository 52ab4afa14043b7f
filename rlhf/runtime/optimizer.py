"""The optimiser step: AdamW with its state in 32 bits, in 8 or in CPU memory, and the `Learner` that takes it."""

import logging
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rlhf.config.schema.train import OptimizationConfig
from rlhf.errors import TrainingError, UserError
from rlhf.runtime.distributed.parallel import Replicas, local, shard, whole
from rlhf.runtime.out_of_memory import Checkpointing, P, run_passes
from rlhf.runtime.precision import add_dither, remove_dither
from rlhf.runtime.runtime import Runtime
from rlhf.types import Record

logger = logging.getLogger(__name__)

MOMENTS = ("exp_avg", "exp_avg_sq")
# All are powers of two, so scaling and unscaling round nothing.
FIRST_SCALE = 2.0**16
LOWEST_SCALE = 2.0**-8
HIGHEST_SCALE = 2.0**24
BACKOFF = 4
UPDATES_BEFORE_DOUBLING = 100
MAX_SKIPS_IN_A_ROW = 3


class OffloadedAdamW(torch.optim.AdamW):
    """Keeps its moments in CPU memory. The GPU still does the arithmetic, one weight at a time, to the same bits."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        [group] = self.param_groups
        weights = group["params"]
        try:
            for weight in weights:
                state = self.state[weight]
                pinned = {name: state[name] for name in state.keys() & MOMENTS}  # Pinning is slow, so these are kept.
                state |= {name: moment.to(weight.device, non_blocking=True) for name, moment in pinned.items()}
                group["params"] = [weight]
                super().step()
                state |= {name: moment.copy_(state[name], non_blocking=True) for name, moment in pinned.items()}
                self.offload(weight)
        finally:
            group["params"] = weights
        torch.cuda.synchronize(weights[0].device)  # A checkpoint may read the moments next.

    def offload(self, weight: nn.Parameter) -> None:
        """For moments that are new, or just loaded."""
        state = self.state[weight]
        for name in state.keys() & MOMENTS:
            if state[name].is_cuda:
                pinned = torch.empty(weight.shape, dtype=weight.dtype).pin_memory()
                state[name] = pinned.copy_(state[name], non_blocking=True)


def make_optimizer(
    module: nn.Module, config: OptimizationConfig, lr: float, *, offload: bool = False
) -> torch.optim.Optimizer:
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    settings: dict[str, Any] = {"lr": lr, "betas": config.betas, "eps": config.eps, "weight_decay": config.weight_decay}
    if config.optimizer == "adamw":
        kind = OffloadedAdamW if offload else torch.optim.AdamW
        return kind(weights, **settings, fused=True)
    if isinstance(weights[0], DTensor):
        raise UserError("train.optimizer: adamw_8bit cannot be sharded. Use train.sharding=ddp, or adamw.")
    try:
        from bitsandbytes.optim import AdamW8bit
    except ImportError as error:
        raise UserError("train.optimizer: adamw_8bit needs `pip install bitsandbytes`.") from error
    optimizer = AdamW8bit(weights, **settings)
    _keep_embeddings_in_32_bits(optimizer, module)
    return optimizer


def _keep_embeddings_in_32_bits(optimizer: Any, module: nn.Module) -> None:
    """Rare and common tokens' gradients differ too much for 8 bits. A tied head is the same weight.

    This decides new state only: state from a checkpoint goes on in the width that it has.
    """
    for layer in module.modules():
        if isinstance(layer, nn.Embedding) and layer.weight.requires_grad:
            optimizer.mng.override_config(layer.weight, "optim_bits", 32)
            # bitsandbytes keeps overrides for the whole process by `id`, which a later run's weight could get.
            weakref.finalize(optimizer, optimizer.mng.pid2config.pop, id(layer.weight), None)


def rate_factor(config: OptimizationConfig, total_updates: int, updates: int) -> float:
    """transformers' schedules. Importing those would import peft."""
    if updates < config.warmup_steps:
        return updates / config.warmup_steps
    decaying = max(1, total_updates - config.warmup_steps)
    if config.schedule == "linear":
        return max(0.0, (total_updates - updates) / decaying)
    if config.schedule == "cosine":
        return 0.5 * (1.0 + math.cos(math.pi * ((updates - config.warmup_steps) / decaying)))
    return 1.0


@dataclass(frozen=True)
class LossScale:
    """Without it fp16 rounds small gradients to zero.

    torch's GradScaler drops each update that overflows, and a run here may have only a few dozen.
    """

    value: float = FIRST_SCALE
    updates: int = 0
    """Since the value last changed."""

    def after_overflow(self) -> "LossScale | None":
        """None once a lower scale is past helping."""
        return LossScale(self.value / BACKOFF) if self.value > LOWEST_SCALE else None

    def after_update(self) -> "LossScale":
        if self.updates + 1 < UPDATES_BEFORE_DOUBLING:
            return LossScale(self.value, self.updates + 1)
        return LossScale(min(self.value * 2, HIGHEST_SCALE))


class Learner:
    """A model being trained, with its optimiser and schedule."""

    def __init__(
        self,
        module: nn.Module,
        layers: Iterable[nn.Module],
        runtime: Runtime,
        config: OptimizationConfig,
        *,
        lr: float,
        total_updates: int,
        checkpointing: Checkpointing | None = None,
    ) -> None:
        self.runtime = runtime
        self.module = module
        self.checkpointing = checkpointing
        if runtime.sharded:
            shard(module, layers, runtime)
        else:
            module.to(runtime.device).eval()
        has_replicas = runtime.processes.count > 1 and not runtime.sharded
        self._replicas = Replicas(module, runtime.processes) if has_replicas else None
        if self._replicas and runtime.device.type == "cuda":
            self._replicas.average_gradients()  # Or the first update would hold its gradients beside DDP's buckets.
        self.parameters = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        """In a 16-bit run they are dithered, so that every cast of them keeps what has been learned."""
        for weight in self.parameters.values():
            add_dither(weight, runtime.dtype)
        self.optimizer = make_optimizer(module, config, lr, offload=runtime.offload_optimizer)
        self.max_grad_norm = config.max_grad_norm or math.inf
        # The rate is a function of our own count, so a checkpoint needs no scheduler state.
        self._rate_factor = partial(rate_factor, config)
        self.total_updates = total_updates
        """The length of the schedule. `train.budget` changes it as the run goes."""
        self.schedule_start = 0
        """The updates that come before the schedule, each at a rate of its own."""
        self._peak_lr = lr
        self.optimizer.param_groups[0]["lr"] = lr * self._rate_factor(total_updates, 0)
        self.counts = {"updates": 0, "skipped": 0, "skipped_in_a_row": 0}
        self.loss_scale = LossScale() if runtime.dtype == torch.float16 else None

    @contextmanager
    def exact_weights(self) -> Iterator[None]:
        """For changing or saving them. No pass may run meanwhile."""
        for weight in self.parameters.values():
            remove_dither(weight, self.runtime.dtype)
        try:
            yield
        finally:
            for weight in self.parameters.values():
                add_dither(weight, self.runtime.dtype)

    def state(self) -> Record:
        """What a checkpoint holds beside the weights and the optimiser's tensors."""
        return {**self.counts, "loss_scale": asdict(self.loss_scale)} if self.loss_scale else {**self.counts}

    def load_state(self, state: Record) -> None:
        self.counts = {name: state[name] for name in self.counts}
        if self.loss_scale and "loss_scale" in state:
            self.loss_scale = LossScale(**state["loss_scale"])

    def load_optimizer_state(self, weight: nn.Parameter, part: str, value: Tensor | float) -> None:
        self.optimizer.state[weight][part] = value
        if isinstance(self.optimizer, OffloadedAdamW):
            self.optimizer.offload(weight)

    def has_finite_weights(self) -> bool:
        """Every process must call this together."""
        shards = [local(weight.detach()) for weight in self.parameters.values()]
        extremes = [bound for shard in shards if shard.numel() for bound in shard.aminmax()]
        return all(self.runtime.processes.gather(bool(torch.stack(extremes).isfinite().all())))

    @property
    def lr(self) -> float:
        """The rate of the latest optimiser step."""
        return self.optimizer.param_groups[0]["lr"]

    def update(
        self,
        cut: Callable[[], Sequence[P]],
        loss_of: Callable[[nn.Module, P], Tensor],
        on_retry: Callable[[], object] = lambda: None,
        lr: float | None = None,
    ) -> float | None:
        """One optimiser step on the sum of all processes' losses. Returns the gradient's norm, or None if skipped.

        `cut` gives this process's micro-batches. `loss_of` must call the module that it is given, and divide by the
        whole minibatch's denominator itself. After an overflow in fp16, or running out of memory, all micro-batches
        run again. `on_retry` comes first, to drop what `loss_of` added up. `lr` replaces the schedule's rate.
        """

        def undo() -> None:
            self._clear_gradients()
            on_retry()

        def backward(scale: LossScale | None) -> float:
            # DDP and FSDP2 take the mean over processes, and we want the sum.
            factor = self.runtime.processes.count * (scale.value if scale else 1)

            def add_gradient(batch: P) -> None:
                (loss_of(self.module, batch) * (0 if batch.filler else factor)).backward()

            run_passes(cut, add_gradient, self.runtime, name="an update", undo=undo, checkpointing=self.checkpointing)
            if self._replicas:
                self._replicas.average_gradients()
            if scale:
                self._multiply_gradients(1 / scale.value)
            return _gradient_norm(self._gradients())

        scale = self.loss_scale
        norm = backward(scale)
        # The norm is the same in every process, so they all go round together.
        while not math.isfinite(norm) and scale and (scale := scale.after_overflow()):
            undo()
            norm = backward(scale)

        if not math.isfinite(norm):
            self._skip()  # No scale has helped, so the scale was not the cause, and it stays as it was.
            return None
        self._step(norm, self._scheduled_lr() if lr is None else lr)
        self.loss_scale = scale.after_update() if scale else None
        return norm

    def _gradients(self) -> list[Tensor]:
        """An unused weight gets zeros, or an expert's step would depend on which micro-batches were skipped."""
        gradients = []
        for weight in self.parameters.values():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            gradients.append(weight.grad)
        return gradients

    def _multiply_gradients(self, factor: float) -> None:
        torch._foreach_mul_([local(gradient) for gradient in self._gradients()], factor)

    def _clear_gradients(self) -> None:
        # Under DDP the gradients are views of its buffers. Dropping them would make a second copy.
        self.optimizer.zero_grad(set_to_none=self._replicas is None)

    def _scheduled_lr(self) -> float:
        updates = max(self.counts["updates"] - self.schedule_start, 0)  # `rlhf check` times one before the start.
        return self._peak_lr * self._rate_factor(self.total_updates, updates)

    def _step(self, norm: float, lr: float) -> None:
        if norm > self.max_grad_norm:
            self._multiply_gradients(self.max_grad_norm / (norm + 1e-6))
        self.optimizer.param_groups[0]["lr"] = lr
        self.counts["updates"] += 1  # First, so that a step that fails halfway counts as a change of the weights.
        with self.exact_weights():
            self.optimizer.step()
        self._clear_gradients()
        self.counts["skipped_in_a_row"] = 0

    def _skip(self) -> None:
        self._clear_gradients()
        self.counts["skipped"] += 1
        self.counts["skipped_in_a_row"] += 1
        if self.counts["skipped_in_a_row"] >= MAX_SKIPS_IN_A_ROW:
            error = TrainingError(
                f"The gradient was not finite {MAX_SKIPS_IN_A_ROW} times in a row, so the run stopped. No such update "
                "was applied, and the checkpoints are intact. Try a lower train.lr, or train.precision=fp32."
            )
            self.runtime.processes.raise_on_all(error)
        logger.warning("The gradient is not finite, so this update is skipped.")


def _gradient_norm(gradients: list[Tensor]) -> float:
    if gradients[0].device.type == "cpu":
        # One long float32 reduction on a CPU is off by up to a percent on an embedding table, so reduce rows first.
        gradients = [
            torch.linalg.vector_norm(gradient, dim=-1) if gradient.dim() > 1 else gradient for gradient in gradients
        ]
    return whole(nn.utils.get_total_norm(gradients)).item()
