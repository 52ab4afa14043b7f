"""A model being trained, with its optimiser and schedule."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn
from transformers import get_scheduler

from rlhf.config.schema import OptimizationConfig
from rlhf.errors import TrainingError
from rlhf.runtime.loss_scale import LossScale
from rlhf.runtime.optimizer import make_optimizer
from rlhf.runtime.runtime import Runtime
from rlhf.runtime.tensors import local, whole
from rlhf.types import Record

logger = logging.getLogger(__name__)

MAX_SKIPS_IN_A_ROW = 3


class Pass(Protocol):
    @property
    def filler(self) -> bool: ...


P = TypeVar("P", bound=Pass)


class Learner:
    def __init__(
        self,
        module: nn.Module,
        layers: Iterable[nn.Module],
        runtime: Runtime,
        config: OptimizationConfig,
        *,
        lr: float,
        total_updates: int,
    ) -> None:
        self.runtime = runtime
        self.module = module
        self.distributed = runtime.distribute(module, layers)
        self.parameters = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self.optimizer = make_optimizer(module, config, lr)
        self.max_grad_norm = config.max_grad_norm or math.inf
        # The rate is a function of our own count, so a checkpoint needs no scheduler state.
        name = "constant_with_warmup" if config.schedule == "constant" else config.schedule
        self._rate_factor = get_scheduler(name, self.optimizer, config.warmup_steps, total_updates).lr_lambdas[0]
        self._peak_lr = lr
        self.counts = {"updates": 0, "skipped": 0, "skipped_in_a_row": 0}
        self.loss_scale = LossScale() if runtime.dtype == torch.float16 else None

    def state(self) -> Record:
        """What a checkpoint holds beside the weights and the optimiser's tensors."""
        return {**self.counts, "loss_scale": asdict(self.loss_scale)} if self.loss_scale else {**self.counts}

    def load_state(self, state: Record) -> None:
        self.counts = {name: state[name] for name in self.counts}
        if self.loss_scale and "loss_scale" in state:
            self.loss_scale = LossScale(**state["loss_scale"])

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
        micro_batches: Sequence[P],
        loss_of: Callable[[nn.Module, P], Tensor],
        on_retry: Callable[[], object] = lambda: None,
    ) -> float | None:
        """One optimiser step on the sum of all processes' losses. Returns the gradient's norm, or None if skipped.

        `loss_of` must call the module that it is given, and divide by the whole minibatch's denominator itself.
        After an overflow in fp16 all micro-batches run again. `on_retry` comes first, to drop what `loss_of` added up.
        """
        weights, scale = list(self.parameters.values()), self.loss_scale
        norm = self._backward(micro_batches, loss_of, scale)
        # The norm is the same in every process, so they all go round together.
        while not math.isfinite(norm) and scale and (scale := scale.after_overflow()):
            self._clear_gradients()
            on_retry()
            norm = self._backward(micro_batches, loss_of, scale)

        finite = math.isfinite(norm)
        if finite:
            self._step(weights, norm)
            # If no scale helps, the scale was not the cause, and it stays as it was.
            self.loss_scale = scale.after_update() if scale else None
        self._clear_gradients()
        self._count(finite)
        return norm if finite else None

    def _backward(
        self, micro_batches: Sequence[P], loss_of: Callable[[nn.Module, P], Tensor], scale: LossScale | None
    ) -> float:
        """Leaves the unscaled gradient on the weights, and returns its norm."""
        accelerator = self.runtime.accelerator
        # DDP and FSDP2 take the mean over processes, and we want the sum.
        factor = self.runtime.processes.count * (scale.value if scale else 1)
        for index, batch in enumerate(micro_batches, start=1):
            # Holding back FSDP2's reduction would keep whole gradients on every process.
            holds_back = index < len(micro_batches) and not self.runtime.sharded
            with accelerator.no_sync(self.distributed) if holds_back else nullcontext():
                (loss_of(self.distributed, batch) * (0 if batch.filler else factor)).backward()

        weights = list(self.parameters.values())
        for weight in weights:
            if weight.grad is None:  # Or an expert's step would depend on which micro-batches were skipped.
                weight.grad = torch.zeros_like(weight)
        if scale:
            torch._foreach_mul_(_local_gradients(weights), 1 / scale.value)
        return _gradient_norm(weights)

    def _clear_gradients(self) -> None:
        # Under DDP the gradients are views of its buffers. Dropping them would make a second copy.
        self.optimizer.zero_grad(set_to_none=not isinstance(self.distributed, nn.parallel.DistributedDataParallel))

    def _step(self, weights: list[nn.Parameter], norm: float) -> None:
        if norm > self.max_grad_norm:
            torch._foreach_mul_(_local_gradients(weights), self.max_grad_norm / (norm + 1e-6))
        self.optimizer.param_groups[0]["lr"] = self._peak_lr * self._rate_factor(self.counts["updates"])
        self.counts["updates"] += 1  # First, so that a step that fails halfway counts as a change of the weights.
        self.optimizer.step()

    def _count(self, finite: bool) -> None:
        self.counts["skipped_in_a_row"] = 0 if finite else self.counts["skipped_in_a_row"] + 1
        if finite:
            return
        self.counts["skipped"] += 1
        if self.counts["skipped_in_a_row"] >= MAX_SKIPS_IN_A_ROW:
            error = TrainingError(
                f"The gradient was not finite {MAX_SKIPS_IN_A_ROW} times in a row, so the run stopped. No such update "
                "was applied, and the checkpoints are intact. Try a lower train.lr, or train.precision=fp32."
            )
            self.runtime.processes.raise_on_all(error)
        logger.warning("The gradient is not finite, so this update is skipped.")


def _local_gradients(weights: list[nn.Parameter]) -> list[Tensor]:
    return [local(weight.grad) for weight in weights if weight.grad is not None]


def _gradient_norm(weights: list[nn.Parameter]) -> float:
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    if gradients[0].device.type == "cpu":
        # One long float32 reduction on a CPU is off by up to a percent on an embedding table, so reduce rows first.
        gradients = [
            torch.linalg.vector_norm(gradient, dim=-1) if gradient.dim() > 1 else gradient for gradient in gradients
        ]
    return whole(nn.utils.get_total_norm(gradients)).item()
