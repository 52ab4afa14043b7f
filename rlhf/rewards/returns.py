"""Reads whatever a function or a server returned as one outcome for each sample."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from typing import TypeGuard

from rlhf.rewards.scorer import Failure, RewardResult, Sample, excerpt

FLOAT32_MAX = 3.4e38


def read_batch(returned: object, samples: list[Sample]) -> list[RewardResult]:
    """A list with an entry for each sample, or OpenRLHF's `{"rewards": ..., "extra_logs": ...}` around one."""
    logs: object = {}
    if isinstance(returned, Mapping) and "rewards" in returned:
        logs = returned.get("extra_logs")
        returned = _plain(returned["rewards"])
        if len(samples) == 1 and not isinstance(returned, list):
            returned = [returned]
    values = _plain(returned)
    if not isinstance(values, list) or len(values) != len(samples):
        got = f"a list of length {len(values)}" if isinstance(values, list) else excerpt(values)
        summary = f"returned {got} for {len(samples)} completions, where a list with one reward for each is needed"
        return [RewardResult(failure=Failure("length", summary))] * len(samples)
    if _is_column(values, samples):
        values = [value[0] for value in values]
    outcomes = [read_one(value, sample) for value, sample in zip(values, samples, strict=True)]
    return with_extras(outcomes, logs) if isinstance(logs, Mapping) else outcomes


def read_one(returned: object, sample: Sample) -> RewardResult:
    """A number, None, a number for each token, or verl's `{"score": ..., "other": ...}`."""
    if isinstance(returned, Mapping) and "score" in returned:
        others = {name: value for name, value in returned.items() if name != "score"}
        return with_extras([read_one(returned["score"], sample)], others)[0]
    value = _plain(returned)
    if value is None:
        return RewardResult()
    if _is_number(value):
        return RewardResult(float(value))
    if not (isinstance(value, list) and all(map(_is_number, value))):
        summary = f"returned {excerpt(value)}, where a finite number or None is needed"
        return RewardResult(failure=Failure("value", summary))
    if len(value) != len(sample.episode.ids):
        summary = f"returned {len(value)} per-token rewards for the {len(sample.episode.ids)} in completion_ids"
        return RewardResult(failure=Failure("tokens", summary))
    return RewardResult([float(reward) for reward in value])


def with_extras(outcomes: list[RewardResult], logs: Mapping[str, object]) -> list[RewardResult]:
    """Each entry of `logs` is one number for all the samples, or a list with one for each. The rest is left out."""
    extras = [dict(outcome.extras) for outcome in outcomes]
    for name, logged in logs.items():
        values = _plain(logged)
        if not isinstance(values, list) or len(values) != len(outcomes):
            values = [values] * len(outcomes)
        for sample_extras, value in zip(extras, values, strict=True):
            if _is_number(value):
                sample_extras[str(name)] = float(value)
    return [replace(outcome, extras=more) for outcome, more in zip(outcomes, extras, strict=True)]


def _plain(value: object) -> object:
    """Tensors, arrays, tuples and generators become lists and Python numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | range | Iterator):
        return [_plain(item) for item in value]
    return float(value) if isinstance(value, Decimal | Fraction) else value


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and abs(value) <= FLOAT32_MAX


def _is_column(values: list[object], samples: list[Sample]) -> bool:
    """A classifier's (samples, 1) output is one reward for each sample, and none for each token."""
    all_single = all(isinstance(value, list) and len(value) == 1 for value in values)
    return all_single and any(len(sample.episode.ids) != 1 for sample in samples)
