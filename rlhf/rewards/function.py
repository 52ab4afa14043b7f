"""A user's function as a reward source, in a worker or in the trainer's own process."""

import functools
import logging
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from rlhf.config.schema.rewards import FunctionSource
from rlhf.errors import UserError
from rlhf.plugins import load_object, with_held_files
from rlhf.rewards.base import Failure, Pending, Reward, RewardResult, Sample, printable
from rlhf.rewards.conventions import RewardCaller
from rlhf.types import RewardFunction
from rlhf.workers.process import FunctionWorker
from rlhf.workers.snapshot import Snapshot

logger = logging.getLogger(__name__)

# A function that hangs on everything would otherwise cost one time limit for each sample of the batch.
HOPELESS_TIMEOUTS = 16


class FunctionReward(Reward):
    def __init__(
        self,
        key: str,
        config: FunctionSource,
        function: RewardFunction | None,
        columns: list[str],
        steps: int,
        has_instances: bool = False,
    ) -> None:
        if function is None and config.path is None:
            raise UserError(f"{key}.path is required, as file.py:name, unless the function is given to rlhf.train.")
        self.label = str(config.path) if function is None else getattr(function, "__name__", type(function).__name__)
        self._key = key
        self._function = function
        self._load = functools.partial(_load, key, config, columns, steps, has_instances)
        self._local: RewardCaller | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=key)
        self._has_warned = False
        self._worker: FunctionWorker[list[Sample] | None, Any] | None = None
        self._worker_reads_environments = False
        if config.in_process:
            self._local = self._load(function)
            return
        try:
            pickled = None if function is None else _pickle(function)
        except Exception as error:
            self._keep_in_process(error)
            return
        self.starts = "whole_batch"
        load = with_held_files(functools.partial(_load_in_worker, self._load, pickled))
        self._worker = FunctionWorker(key, load, config.timeout)
        self._loading = self._thread.submit(self._worker.start)

    @property
    def reads_environments(self) -> bool:
        return self._local.reads_environments if self._local else self._worker_reads_environments

    def wait_until_ready(self) -> None:
        if self._worker is None:
            return
        try:
            self._loading.result()
            self._worker_reads_environments = self._worker.ask(None) is True
        except UserError as error:
            if self._function is None:
                raise
            self._keep_in_process(error)
            self.starts = "when_asked"

    def submit(self, samples: list[Sample]) -> Pending:
        are_copies = all(isinstance(sample.environment, Snapshot) for sample in samples)
        if self.reads_environments and not are_copies and not self._local:
            self._keep_in_process("it reads `environments`, and env.isolate leaves those there")
        if self._local:
            return lambda: self._score(samples)
        if not self.reads_environments:
            samples = [replace(sample, environment=None) for sample in samples]
        return self._thread.submit(self._score, samples).result

    def close(self) -> None:
        if self._worker:
            self._worker.interrupt()
        self._thread.shutdown(cancel_futures=True)
        if self._worker:
            self._worker.close()
        if self._local:
            self._local.close()

    def _keep_in_process(self, reason: object) -> None:
        self._local = self._load(self._function)
        logger.warning(
            f"{self._key} runs in the trainer's process, with no time limit: it cannot be sent to a worker ({reason})."
        )

    def _score(self, samples: list[Sample]) -> list[RewardResult]:
        if not samples:
            return []
        reply = self._attempt(samples)
        if not isinstance(reply, Failure):
            return reply
        outcomes = score_in_parts(self._attempt, samples, reply)
        if not self._has_warned and not any(outcome.failure for outcome in outcomes):
            self._has_warned = True
            advice = f" Raise {self._key}.timeout to save the lost time." if reply.kind == "timeout" else ""
            logger.warning(
                f"{self._key} ({self.label}) {printable(reply.summary)} on {len(samples)} rows, "
                f"but scored them all in smaller calls.{advice}"
            )
        return outcomes

    def _attempt(self, samples: list[Sample]) -> list[RewardResult] | Failure:
        if self._local is None:
            assert self._worker
            reply = self._worker.ask(samples)
            if isinstance(reply, Failure) and reply.kind == "pickle":
                return replace(reply, summary=f"{reply.summary}, and so needs in_process=true")
            return reply
        try:
            return self._local(samples)
        except (Exception, SystemExit) as error:
            return Failure.of(error)


def score_in_parts(
    attempt: Callable[[list[Sample]], list[RewardResult] | Failure], samples: list[Sample], failure: Failure
) -> list[RewardResult]:
    """After `failure` on all of the samples, tries each group, and then each sample of the groups that failed."""
    groups: dict[int, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.draw, []).append(sample)

    outcomes: dict[tuple[int, int], RewardResult] = {}
    suspects: list[Sample] = []
    for group in groups.values():
        reply = attempt(group) if len(group) < len(samples) else failure
        if isinstance(reply, Failure):
            if len(group) > 1:
                suspects += group
            reply = [RewardResult(failure=reply)] * len(group)
        for sample, outcome in zip(group, reply, strict=True):
            outcomes[sample.draw, sample.index] = outcome

    # Across the groups first, so that giving up rests on as many prompts as it can.
    for tried, sample in enumerate(sorted(suspects, key=lambda sample: sample.index)):
        if tried == HOPELESS_TIMEOUTS and all(map(_timed_out, outcomes.values())):
            break
        reply = attempt([sample])
        outcomes[sample.draw, sample.index] = RewardResult(failure=reply) if isinstance(reply, Failure) else reply[0]
    return [outcomes[sample.draw, sample.index] for sample in samples]


def _timed_out(outcome: RewardResult) -> bool:
    return outcome.failure is not None and outcome.failure.kind == "timeout"


def _pickle(function: RewardFunction) -> bytes:
    import cloudpickle

    return cloudpickle.dumps(function)


def _load_in_worker(
    load: Callable[[bytes | None], RewardCaller], pickled: bytes | None
) -> Callable[[list[Sample] | None], object]:
    """None asks whether it reads `environments`."""
    caller = load(pickled)
    return lambda samples: caller.reads_environments if samples is None else caller(samples)


def _load(
    key: str,
    config: FunctionSource,
    columns: list[str],
    steps: int,
    has_instances: bool,
    function: RewardFunction | bytes | None,
) -> RewardCaller:
    if function is None:
        function = load_object(str(config.path), f"{key}.path")
    elif isinstance(function, bytes):
        function = pickle.loads(function)
    return RewardCaller(function, key, config, columns, steps, has_instances)
