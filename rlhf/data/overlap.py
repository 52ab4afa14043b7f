"""Finds the held-out rows whose prompts are also trained on, so that no held-out figure counts them."""

import hashlib
import logging
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from rlhf.data.mixture import Mixture, SourceDataset, T
from rlhf.types import Messages, Metrics

logger = logging.getLogger(__name__)

KEY = np.dtype([("question", "<u8"), ("setting", "<u8")])
"""The hashes of a row's conversation, and of its system messages."""


@dataclass(frozen=True)
class TrainedPrompts:
    keys: np.ndarray
    """Of type `KEY`, each once."""

    @classmethod
    def of(cls, parts: Sequence[SourceDataset[Any]]) -> Self:
        return cls.from_bytes(b"".join(map(_keys, parts)))

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        return cls(np.unique(np.frombuffer(stored, KEY, count=len(stored) // KEY.itemsize)))

    def holds(self, part: SourceDataset[Any]) -> np.ndarray:
        """For each row. Its setting counts only if training tells rows with that question apart by theirs."""
        keys = np.frombuffer(_keys(part), KEY)
        questions, settings = np.unique(self.keys["question"], return_counts=True)
        return np.isin(keys["question"], questions[settings == 1]) | np.isin(keys.view("V16"), self.keys.view("V16"))


def leave_out_trained(
    held_out: Sequence[SourceDataset[T]], trained: TrainedPrompts, keep: bool
) -> list[SourceDataset[T]]:
    """A set that would have nothing left stays whole, and is marked as training data."""
    by_set = defaultdict(list)
    for part in held_out:
        by_set[part.set_name].append(part)
    return [part for name, parts in by_set.items() for part in _leave_out_of_set(name, parts, trained, keep)]


def as_training_data(parts: Iterable[SourceDataset[T]]) -> list[SourceDataset[T]]:
    return [replace(part, is_training_data=True) for part in parts]


def overlap_metrics(one_set: Mixture[Any]) -> Metrics:
    """Nothing, for a set that shares no prompt with training."""
    metrics = {"eval/left_out": one_set.left_out, "eval/is_training_data": int(one_set.is_training_data)}
    return {name: value for name, value in metrics.items() if value}


def _leave_out_of_set(
    name: str, parts: list[SourceDataset[T]], trained: TrainedPrompts, keep: bool
) -> list[SourceDataset[T]]:
    if any(part.is_training_data for part in parts):
        return parts
    shared = [part.rows[trained.holds(part)] for part in parts]
    count, total = sum(map(len, shared)), sum(len(part.rows) for part in parts)
    if not count:
        return parts
    prompts = f"evaluation prompts{name and ' of '}{name}"
    if count == total:
        logger.warning("All %d %s are also in the training data, so their figures are marked as that.", total, prompts)
        return as_training_data(parts)
    first = next(part.table.where(int(rows[0])) for part, rows in zip(parts, shared, strict=True) if len(rows))
    found = f"{count} of the {total} {prompts} are also in the training data (first: {first})"
    if keep:
        logger.warning("%s. With data.overlap=keep, the figures count them.", found)
        return parts
    logger.warning("%s, and are left out.", found)
    return [
        replace(part.select(~np.isin(part.rows, rows)), left_out=part.left_out + count)
        for part, rows in zip(parts, shared, strict=True)
    ]


def _keys(part: SourceDataset[Any]) -> bytes:
    return b"".join(_key(part.asked(row)) for row in part.rows.tolist())


def _key(asked: Messages) -> bytes:
    """Runs store these, so another method needs another file."""
    question: list[str] = []
    setting: list[str] = []
    for message in asked:
        words = setting if message["role"] in ("system", "developer") else question
        words += str(message["content"]).split()
    texts = (unicodedata.normalize("NFC", " ".join(words)) for words in (question, setting))
    return b"".join(hashlib.sha256(text.encode(errors="replace")).digest()[:8] for text in texts)
