"""Sources that ask a server, and the `http` one. Requests start as soon as a group is sampled."""

import asyncio
import logging
from abc import abstractmethod

from rlhf.errors import UserError
from rlhf.rewards.returns import read_batch
from rlhf.rewards.scorer import Pending, Reward, RewardResult, Sample
from rlhf.rewards.server import RequestError, RewardClient
from rlhf.runtime.event_loop import EventLoop
from rlhf.types import Completion, Episode, Prompt

logger = logging.getLogger(__name__)

TRIAL_PROMPT = "What is 1 + 1?"
TRIAL_ANSWER = "2"
TRIAL = Sample(
    step=0,
    draw=0,
    index=0,
    episode=Episode.of(
        Prompt(TRIAL_PROMPT, TRIAL_PROMPT, TRIAL_PROMPT, [], {"answer": TRIAL_ANSWER}),
        Completion([0], [0.0], 0.0, "stop", f" The answer is {TRIAL_ANSWER}."),
    ),
)
"""Sent once at the start, so that a wrong address, key or model shows before the policy is loaded."""


class RemoteReward(Reward):
    starts = "each_group"

    def __init__(self, key: str, server: RewardClient) -> None:
        self._key = key
        self._server = server
        self._loop = EventLoop()

    def wait_until_ready(self) -> None:
        try:
            self._loop.submit(self._send_trial()).result()
        except RequestError as error:
            raise UserError(
                f"{self._key} sent a trial request, and {error.failure.summary}. "
                f"Check that the server is running, and the settings under {self._key}."
            ) from None

    def submit(self, samples: list[Sample]) -> Pending:
        return self._loop.submit(self._score(samples)).result

    def close(self) -> None:
        self._loop.cancel_all()
        self._loop.submit(self._server.close()).result()
        self._loop.close()

    @abstractmethod
    async def _send_trial(self) -> None:
        """Raises RequestError if real requests would fail too."""

    @abstractmethod
    async def _score(self, samples: list[Sample]) -> list[RewardResult]: ...


class HttpReward(RemoteReward):
    async def _send_trial(self) -> None:
        try:
            await self._server.post(_request([TRIAL]))
        except RequestError as error:
            # A server that looks prompts up in its own data fails on a made-up one, and works all the same.
            if error.status not in (400, 422, 500):
                raise
            logger.warning(f"{self._key} sent a made-up prompt as a trial, and {error.failure.summary}. Going on.")

    async def _score(self, samples: list[Sample]) -> list[RewardResult]:
        try:
            reply = await self._server.post(_request(samples))
        except RequestError as error:
            if error.failure.blameless or len(samples) == 1:
                return [RewardResult(failure=error.failure)] * len(samples)
            # One by one, or a completion that upsets the server would take its whole group out of training.
            alone = await asyncio.gather(*(self._score([sample]) for sample in samples))
            return [outcome for [outcome] in alone]
        return read_batch(self._redact_strings(reply), samples)

    def _redact_strings(self, reply: object) -> object:
        """A string in a reply is never a reward, but the message that says so quotes it."""
        if isinstance(reply, str):
            return self._server.redact(reply)
        if isinstance(reply, list):
            return [self._redact_strings(item) for item in reply]
        if isinstance(reply, dict):
            return {name: self._redact_strings(item) for name, item in reply.items()}
        return reply


def _request(samples: list[Sample]) -> dict[str, object]:
    # All but `completions` is OpenRLHF's request, so that servers written for it work.
    return {
        "query": [sample.transcript for sample in samples],
        "prompts": [sample.prompt.text for sample in samples],
        "completions": [sample.completion.text for sample in samples],
        "labels": [sample.answer for sample in samples],
    }
