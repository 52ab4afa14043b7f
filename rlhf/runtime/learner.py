"""A model being trained, with its optimiser and schedule."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

import torch
from torch import Tensor, nn
from transformers import get_scheduler

from rlhf.config.schema.train import OptimizationConfig
from rlhf.errors import TrainingError
from rlhf.runtime.dither import add_dither, remove_dither
from rlhf.runtime.loss_scale import LossScale
from rlhf.runtime.optimizer import OffloadedAdamW, make_optimizer
from rlhf.runtime.out_of_memory import Checkpointing, P, run_passes
from rlhf.runtime.runtime import Runtime
from rlhf.runtime.tensors import local, whole
from rlhf.types import Record

logger = logging.getLogger(__name__)

MAX_SKIPS_IN_A_ROW = 3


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
        checkpointing: Checkpointing | None = None,
    ) -> None:
        self.runtime = runtime
        self.module = module
        self.checkpointing = checkpointing
        self._replicas = runtime.distribute(module, layers)
        if self._replicas and runtime.device.type == "cuda":
            self._replicas.average_gradients()  # Or the first update would hold its gradients beside DDP's buckets.
        self.parameters = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        """In a 16-bit run they are dithered, so that every cast of them keeps what has been learned."""
        for weight in self.parameters.values():
            add_dither(weight, runtime.dtype)
        self.optimizer = make_optimizer(module, config, lr, offload=runtime.offload_optimizer)
        self.max_grad_norm = config.max_grad_norm or math.inf
        # The rate is a function of our own count, so a checkpoint needs no scheduler state.
        name = "constant_with_warmup" if config.schedule == "constant" else config.schedule
        self._rate_factor = get_scheduler(name, self.optimizer, config.warmup_steps, total_updates).lr_lambdas[0]
        self._peak_lr = lr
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
    ) -> float | None:
        """One optimiser step on the sum of all processes' losses. Returns the gradient's norm, or None if skipped.

        `cut` gives this process's micro-batches. `loss_of` must call the module that it is given, and divide by the
        whole minibatch's denominator itself. After an overflow in fp16, or running out of memory, all micro-batches
        run again. `on_retry` comes first, to drop what `loss_of` added up.
        """

        def undo() -> None:
            self._clear_gradients()
            on_retry()

        weights, scale = list(self.parameters.values()), self.loss_scale
        norm = self._backward(cut, loss_of, undo, scale)
        # The norm is the same in every process, so they all go round together.
        while not math.isfinite(norm) and scale and (scale := scale.after_overflow()):
            undo()
            norm = self._backward(cut, loss_of, undo, scale)

        finite = math.isfinite(norm)
        if finite:
            self._step(weights, norm)
            # If no scale helps, the scale was not the cause, and it stays as it was.
            self.loss_scale = scale.after_update() if scale else None
        self._clear_gradients()
        self._count(finite)
        return norm if finite else None

    def _backward(
        self,
        cut: Callable[[], Sequence[P]],
        loss_of: Callable[[nn.Module, P], Tensor],
        undo: Callable[[], None],
        scale: LossScale | None,
    ) -> float:
        """Leaves the unscaled gradient on the weights, and returns its norm."""
        # DDP and FSDP2 take the mean over processes, and we want the sum.
        factor = self.runtime.processes.count * (scale.value if scale else 1)

        def add_gradient(batch: P) -> None:
            (loss_of(self.module, batch) * (0 if batch.filler else factor)).backward()

        run_passes(cut, add_gradient, self.runtime, name="an update", undo=undo, checkpointing=self.checkpointing)
        if self._replicas:
            self._replicas.average_gradients()

        weights = list(self.parameters.values())
        for weight in weights:
            if weight.grad is None:  # Or an expert's step would depend on which micro-batches were skipped.
                weight.grad = torch.zeros_like(weight)
        if scale:
            torch._foreach_mul_(_local_gradients(weights), 1 / scale.value)
        return _gradient_norm(weights)

    def _clear_gradients(self) -> None:
        # Under DDP the gradients are views of its buffers. Dropping them would make a second copy.
        self.optimizer.zero_grad(set_to_none=self._replicas is None)

    def _step(self, weights: list[nn.Parameter], norm: float) -> None:
        if norm > self.max_grad_norm:
            torch._foreach_mul_(_local_gradients(weights), self.max_grad_norm / (norm + 1e-6))
        self.optimizer.param_groups[0]["lr"] = self._peak_lr * self._rate_factor(self.counts["updates"])
        self.counts["updates"] += 1  # First, so that a step that fails halfway counts as a change of the weights.
        with self.exact_weights():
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
