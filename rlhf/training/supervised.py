"""What `rlhf sft`, `rm` and `dpo` share: one model that learns from batches of a fixed data set."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Generic

import torch
from torch import Tensor, nn

from rlhf.config.schema.model import ModelConfig
from rlhf.config.schema.stages import SupervisedConfig
from rlhf.data.mixture import Mixture, T
from rlhf.data.splits import overlap_metrics
from rlhf.models.backbone import Backbone, local_micro_batches
from rlhf.models.loading.source import Source, context_length
from rlhf.models.packed.batching import Example, MicroBatch
from rlhf.models.peft.lora import lora_dropout, seed_dropout
from rlhf.rollout.prompts import NO_LIMIT
from rlhf.rollout.records import Evaluation, join_evaluations
from rlhf.runtime.runtime import Runtime
from rlhf.runtime.seeds import derive_seed
from rlhf.training.setup import make_learner
from rlhf.types import Metrics, Record

logger = logging.getLogger(__name__)


def token_limit(model: ModelConfig, *limits: int | None) -> int:
    context = context_length(Source.of(model).config())
    return min(filter(None, (context, NO_LIMIT, *limits)))


class SupervisedTraining(ABC, Generic[T]):
    sampler_name: str | None = None

    def __init__(
        self,
        config: SupervisedConfig,
        runtime: Runtime,
        model: Backbone,
        fingerprint: str,
        rows: Mixture[T],
        held_out: Mixture[T] | None,
    ) -> None:
        self.runtime, self.model, self.rows = runtime, model, rows
        self.seed, self.has_dropout = config.seed, config.model.lora.dropout > 0
        self.training_data = rows
        self.has_held_out = held_out is not None
        self.held_out: dict[str, list[T]] = {}
        """The rows to evaluate on, by their set's name."""
        self._overlaps: dict[str, Metrics] = {}
        for name, own in held_out.by_set().items() if held_out else ():
            self.held_out[name] = own.first(config.eval.max_prompts)
            self._overlaps[name] = overlap_metrics(own)
            if (taken := len(self.held_out[name])) < len(own):
                logger.info("Evaluating on %d of %d rows. eval.max_prompts=null takes all.", taken, len(own))
        self.batch_size = min(config.train.batch_size, len(rows))
        if self.batch_size < config.train.batch_size:
            logger.info("The data has fewer rows than train.batch_size, so each step takes all %d.", len(rows))
        self.total_steps = config.train.steps or math.ceil(config.train.epochs * len(rows) / self.batch_size)
        lr = config.train.lr or 0.0
        learner = make_learner(model, config.model, config.train, runtime, lr=lr, total_updates=self.total_steps)
        self.learners = {"model": learner}
        self.state: Record = {"cursor": 0}
        self.fingerprints = {"data.train": rows.fingerprint, "model.name": fingerprint}

    def next_batch(self) -> list[T]:
        batch = self.rows.draw(self.state["cursor"], self.batch_size)
        self.state["cursor"] += len(batch)
        return batch

    def update(
        self,
        examples: Sequence[Example],
        metrics_of: Callable[[nn.Module, MicroBatch], dict[str, Tensor]],
        together: int | Sequence[int] = 1,
    ) -> Metrics:
        """One optimiser step. `metrics_of` gives a micro-batch's share of `train/loss` and of any other metrics."""
        totals: dict[str, Tensor] = {}
        device = self.runtime.device

        def loss_of(module: nn.Module, part: MicroBatch) -> Tensor:
            if self.has_dropout:  # The cursor stands for the step, so a resumed run draws the same masks.
                seed_dropout(derive_seed(self.seed, "dropout", self.state["cursor"], part.indices[0]), device)
            metrics = metrics_of(module, part)
            for name, value in metrics.items():
                totals[name] = totals.get(name, 0) + (torch.zeros_like(value) if part.filler else value.detach())
            return metrics["train/loss"]

        learner = self.learners["model"]
        cut = partial(local_micro_batches, self.model, examples, self.runtime, together)
        with lora_dropout(self.model, device) if self.has_dropout else nullcontext():
            norm = learner.update(cut, loss_of, on_retry=totals.clear)
        shares = self.runtime.processes.gather({name: total.item() for name, total in totals.items()})
        return {name: sum(share[name] for share in shares) for name in totals} | {
            "train/grad_norm": norm,
            "train/lr": learner.lr,
            "train/epoch": self.state["cursor"] / len(self.rows),
            "train/skipped_updates": learner.counts["skipped"],
        }

    def evaluate(self) -> Evaluation:
        by_set = {}
        for name, rows in self.held_out.items():
            metrics, records = self.evaluate_on(rows)
            by_set[name] = metrics | self._overlaps[name], records
        return join_evaluations(by_set)

    @abstractmethod
    def evaluate_on(self, rows: list[T]) -> Evaluation: ...

    def merit(self, evaluation: Metrics) -> float | None:
        return -evaluation["eval/loss"] if math.isfinite(evaluation["eval/loss"]) else None
