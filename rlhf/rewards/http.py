"""The `http` reward, and the client that it shares with the judge: with a key, retries, and patience in an outage."""

import asyncio
import email.utils
import json
import logging
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace

import httpx
import tenacity

from rlhf.config.schema.rewards import HttpSource
from rlhf.config.secrets import redact, redact_message
from rlhf.errors import UserError
from rlhf.rewards.base import Pending, Reward, RewardContext, RewardResult, Sample, excerpt, read_batch
from rlhf.runtime.event_loop import EventLoop
from rlhf.runtime.signals import signal_has_come
from rlhf.types import Completion, Episode, Prompt
from rlhf.workers.failure import Failed, Failure

logger = logging.getLogger(__name__)

FIRST_PAUSE = 0.5
LONGEST_PAUSE = 30.0
BUSY_STATUSES = (429, 503, 529)  # These say that the server is at fault, whatever the request holds.
CONTENT_STATUSES = (400, 413, 422, 451)  # These say that it objects to what the request holds.
FLAGGED = re.compile("moderation|flagged|guardrail|content.filter", re.IGNORECASE)  # Tells a filter's 403 from a key's.
BROKEN_OFF = ("error", "abort", "insufficient_system_resource")  # As a `finish_reason`.
STATUS_OF_WORDS = {"rate_limit": 429, "overloaded": 503, "content_filter": 400, "invalid_request": 400}

TRIAL_PROMPT = "What is 1 + 1?"
_PROMPT = Prompt(TRIAL_PROMPT, TRIAL_PROMPT, TRIAL_PROMPT, [], {"answer": "2"})
_COMPLETION = Completion([0], [0.0], 0.0, "stop", " The answer is 2.")
TRIAL = Sample(step=0, draw=0, index=0, episode=Episode.of(_PROMPT, _COMPLETION))
"""Sent once at the start, so that a wrong address, key or model shows before the policy is loaded."""


def _without_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact_message(record.getMessage()), None
    return True


# It logs each request's address, with its query, to a caller of the Python API who has turned logging on.
logging.getLogger("httpx").addFilter(_without_secrets)


class RequestError(Failed):
    def __init__(
        self, kind: str, summary: str, *, status: int | None = None, may_pass: bool = True, blameless: bool = True
    ) -> None:
        super().__init__(Failure(kind, summary, blameless=blameless))
        self.status = status
        self.may_pass = may_pass


class RewardClient:
    """All of its coroutines must run on one event loop."""

    def __init__(self, key: str, url: httpx.URL, config: HttpSource) -> None:
        self._key = key
        self._url = url
        self._config = config
        self._secret = _read_secret(key, config.api_key_env)

        headers = {"Content-Type": "application/json"}
        if self._secret:
            headers["Authorization"] = f"Bearer {self._secret}"
        self._client = httpx.AsyncClient(headers=headers, timeout=None, limits=httpx.Limits(max_connections=None))
        self._slots = asyncio.Semaphore(config.concurrency)

        self._last_answered: str | None = None
        self._quiet_until = 0.0
        self._outage_began: float | None = None
        self._gave_up: UserError | None = None

    async def post(self, body: Mapping[str, object]) -> object:
        """The server's JSON. Raises RequestError if this request fails, and UserError if the server stays down."""
        content = json.dumps(body, default=str)
        retries = self._config.retries
        async with self._slots:
            try:
                return await _retrying(tenacity.stop_after_attempt(max(retries, 1)))(self._send, content)
            except RequestError as error:
                if not error.may_pass or retries == 0:
                    raise
                return await self._last_retry(content, error.status in BUSY_STATUSES)

    async def close(self) -> None:
        await self._client.aclose()

    def redact(self, text: str) -> str:
        """For text from the server that is about to be logged: servers quote a key that they refuse."""
        text = redact(text)  # Before an excerpt cuts one in two.
        if not self._secret:
            return text
        perhaps_escaped = r"\\?".join(map(re.escape, self._secret))
        return re.sub(perhaps_escaped, "[key]", text)

    def quote(self, text: str) -> str:
        return excerpt(self.redact(text), 300)

    async def _last_retry(self, content: str, is_busy: bool) -> object:
        """The last retry is kept until the server is up, so that an outage does not use it up."""

        async def send_if_up() -> object:
            nonlocal is_busy
            # A request that has worked tells a server which is down from one that a completion upsets.
            # A busy server has said what is wrong, and a further request would only add to its load.
            probe = None if is_busy else self._last_answered
            is_up = False
            try:
                if probe:
                    await self._send(probe)
                    is_up = True
                return await self._send(content)
            except RequestError as error:
                is_busy, is_down = error.status in BUSY_STATUSES, bool(probe) and not is_up
                if is_down:
                    error.failure = replace(error.failure, blameless=True)
                if error.may_pass and (is_busy or is_down):
                    self._note_outage(error.failure)
                    raise
                if error.may_pass and is_up:
                    error.failure = replace(error.failure, blameless=False)
                error.may_pass, self._outage_began = False, None
                raise

        await asyncio.sleep(FIRST_PAUSE)
        return await _retrying(tenacity.stop_never)(send_if_up)

    def _note_outage(self, failure: Failure) -> None:
        limit = self._config.outage_timeout
        if signal_has_come():  # A scheduler would kill the run before the wait is over, and so before it saves.
            self._gave_up = UserError(f"{self._key} {failure.summary}, and the run was told to stop meanwhile.")
        elif self._outage_began is None:
            self._outage_began = time.monotonic()
            logger.warning(f"{self._key} {failure.summary}. Waiting up to {limit:g} s for the server to recover.")
        elif time.monotonic() - self._outage_began >= limit:
            self._gave_up = UserError(
                f"{self._key} has had no answer from its server for {limit:g} s. Its last request {failure.summary}. "
                f"Start again when the server is back, or raise {self._key}.outage_timeout to wait longer."
            )
        if self._gave_up:
            raise self._gave_up

    async def _send(self, content: str) -> object:
        while time.monotonic() < self._quiet_until:
            await asyncio.sleep(self._quiet_until - time.monotonic())
        if self._gave_up:
            raise self._gave_up

        response = await self._exchange(content)
        if not response.is_success:
            raise self._refusal(response, response.status_code)
        try:
            reply = json.loads(response.text)
        except (ValueError, RecursionError):
            raise RequestError("json", f"got a reply that is not JSON: {self.quote(response.text)}") from None
        if status := error_status(reply):
            raise self._refusal(response, status)
        self._last_answered = content
        self._outage_began = None
        return reply

    async def _exchange(self, content: str) -> httpx.Response:
        timeout = self._config.timeout
        try:
            # Over the whole exchange: httpx's own limits restart with every byte.
            async with asyncio.timeout(timeout):
                return await self._client.post(self._url, content=content)
        except TimeoutError:
            raise RequestError("timeout", f"got no reply within its timeout of {timeout:g} s") from None
        except httpx.HTTPError as error:
            cause = self.redact(f"{type(error).__name__}: {error}")
            raise RequestError("connection", f"could not reach {self._key}.url ({cause})") from None

    def _refusal(self, response: httpx.Response, status: int) -> RequestError:
        where = "" if status == response.status_code else f" in the body of an HTTP {response.status_code}"
        summary = f"got HTTP {status}{where}: {self.quote(response.text)}"
        is_about_content = status in CONTENT_STATUSES or (status == 403 and FLAGGED.search(response.text))
        if status in (401, 403) and not is_about_content:
            summary += f" (the key comes from the environment variable that {self._key}.api_key_env names)"

        may_pass = status in (408, 429) or status >= 500
        pause = retry_after(response.headers.get("Retry-After", ""))
        if pause > self._config.outage_timeout:
            may_pass = False
            summary += f" (it asks for a pause of {pause:.0f} s, which is more than {self._key}.outage_timeout)"
        if may_pass:  # The server's wish holds for all of this source's requests.
            self._quiet_until = max(self._quiet_until, time.monotonic() + pause)
        return RequestError(f"HTTP {status}", summary, status=status, may_pass=may_pass, blameless=not is_about_content)


def _retrying(stop: tenacity.stop.stop_base) -> tenacity.AsyncRetrying:
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, RequestError) and error.may_pass),
        wait=tenacity.wait_exponential(FIRST_PAUSE, max=LONGEST_PAUSE) + tenacity.wait_random(0, FIRST_PAUSE),
        stop=stop,
        reraise=True,
    )


def error_status(reply: object) -> int | None:
    """The status of an error inside a reply. A gateway sends HTTP 200 early, and can then report one only there."""
    match reply:
        case {"rewards": _} | [{"score": _}]:  # A reward server may log a figure named `error` beside a score.
            return None
        case {"error": error} | [{"error": error}] if error:
            return _status_of(error)
        case {"choices": [{"error": error}, *_]} if error:
            return _status_of(error)
        case {"choices": [{"finish_reason": reason}, *_]} if reason in BROKEN_OFF:
            return 500
        case {"object": "error"}:
            return _status_of(reply)
    return None


def _status_of(error: object) -> int:
    fields = error if isinstance(error, dict) else {}
    codes = [str(fields.get(name)) for name in ("code", "status", "type")]
    for code in codes:
        if re.fullmatch(r"[45]\d\d", code):
            return int(code)
    return next((status for word, status in STATUS_OF_WORDS.items() if word in " ".join(codes)), 500)


def retry_after(header: str) -> float:
    """Seconds to wait. The header gives either those or a date."""
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    try:
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0


def _read_secret(key: str, variable: str | None) -> str:
    if variable is None:
        return ""
    secret = os.environ.get(variable, "").strip()
    if not secret:
        raise UserError(f"{key}.api_key_env names {variable}, which is not set. Export it before the run.")
    if not (secret.isascii() and secret.isprintable()):
        raise UserError(f"{key}.api_key_env names {variable}, which holds characters that no key has. Set it again.")
    return secret


class RemoteReward(Reward, ABC):
    """Asks a server about each group, as soon as that is sampled."""

    starts = "each_group"
    endpoint = ""
    """The end of the address's path, which the user may leave out."""

    def __init__(self, key: str, config: HttpSource, run: RewardContext) -> None:
        super().__init__(key, config, run)
        try:
            url = httpx.URL(config.url)
        except httpx.InvalidURL as error:
            raise UserError(f"{key}.url is not an address: {error}") from None
        if self.endpoint:
            url = url.copy_with(path=url.path.rstrip("/").removesuffix(self.endpoint) + self.endpoint)
        self._client = RewardClient(key, url, config)
        self._loop = EventLoop()

    def wait_until_ready(self) -> None:
        try:
            self._loop.submit(self._send_trial()).result()
        except RequestError as error:
            raise UserError(
                f"{self.key} sent a trial request, and {error.failure.summary}. "
                f"Check that the server is running, and the settings under {self.key}."
            ) from None

    def submit(self, samples: list[Sample]) -> Pending:
        return self._loop.submit(self._score_group(samples)).result

    def close(self) -> None:
        self._loop.cancel_all()
        self._loop.submit(self._client.close()).result()
        self._loop.close()

    @abstractmethod
    async def _send_trial(self) -> None:
        """Raises RequestError if real requests would fail too."""

    @abstractmethod
    async def _score_group(self, samples: list[Sample]) -> list[RewardResult]: ...


class HttpReward(RemoteReward):
    async def _send_trial(self) -> None:
        try:
            await self._client.post(_request([TRIAL]))
        except RequestError as error:
            # A server that looks prompts up in its own data fails on a made-up one, and works all the same.
            if error.status not in (400, 422, 500):
                raise
            logger.warning(f"{self.key} sent a made-up prompt as a trial, and {error.failure.summary}. Going on.")

    async def _score_group(self, samples: list[Sample]) -> list[RewardResult]:
        try:
            reply = await self._client.post(_request(samples))
        except RequestError as error:
            if error.failure.blameless or len(samples) == 1:
                return [RewardResult(failure=error.failure)] * len(samples)
            # One by one, or a completion that upsets the server would take its whole group out of training.
            alone = await asyncio.gather(*(self._score_group([sample]) for sample in samples))
            return [result for [result] in alone]
        return read_batch(self._redact_strings(reply), samples)

    def _redact_strings(self, reply: object) -> object:
        """A string in a reply is never a reward, but the message that says so quotes it."""
        if isinstance(reply, str):
            return self._client.redact(reply)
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
