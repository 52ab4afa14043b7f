"""The reference's log-probability of each answer, computed before training and kept in the run's folder.

The reference is the model that training starts from. So no copy of it is needed, and a resumed run, which loads that
model before its checkpoint, can add the answers that its further steps will draw.
"""

import json
import logging
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from rlhf.data.preferences import Answer
from rlhf.models.backbone import Backbone
from rlhf.runs import atomic
from rlhf.runtime.runtime import Runtime
from rlhf.training.answers import answer_id, infer_logprobs
from rlhf.types import Record

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_NOTES = 30


class ReferenceLogprobs:
    """Every process holds all of them, and calls every method together with the others."""

    def __init__(self, identity: Record, runtime: Runtime) -> None:
        """`identity` tells the reference from other models. A file with another one is not used."""
        self._identity, self._runtime = identity, runtime
        self._logprobs: dict[str, float] = {}

    def of(self, answers: Sequence[Answer]) -> Tensor:
        return torch.tensor([self._logprobs[answer_id(answer)] for answer in answers])

    def read(self, batches: Iterable[Sequence[Answer]], reference: Backbone, file: Path) -> None:
        """Computes those that the file lacks. Batch by batch, so that no figure's rounding depends on later batches."""
        on_main = self._runtime.processes.on_main
        self._logprobs = on_main(lambda: self._stored(file))
        stored, noted_at = len(self._logprobs), time.monotonic()
        for answers in batches:
            new = {key: answer for answer in answers if (key := answer_id(answer)) not in self._logprobs}
            if not new:
                continue
            if len(self._logprobs) == stored:
                logger.info("Computing the reference's log-probabilities, once for the whole run.")
            logprobs = infer_logprobs(reference, list(new.values()), self._runtime)
            self._logprobs.update(zip(new, logprobs.tolist(), strict=True))
            if time.monotonic() - noted_at > SECONDS_BETWEEN_NOTES:
                noted_at = time.monotonic()
                logger.info("The reference has read %s different answers.", f"{len(self._logprobs):,}")
        if len(self._logprobs) > stored:
            content = {"reference": self._identity, "logprobs": self._logprobs}
            on_main(lambda: atomic.write_text(file, json.dumps(content)))

    def _stored(self, file: Path) -> dict[str, float]:
        if not file.exists():
            return {}
        try:
            content = json.loads(file.read_bytes())
            logprobs = {key: float(value) for key, value in content["logprobs"].items()}
            return logprobs if content["reference"] == self._identity else {}
        except (ValueError, KeyError, TypeError, AttributeError):
            logger.warning("%s cannot be read, so its figures are computed again.", file)
            return {}
