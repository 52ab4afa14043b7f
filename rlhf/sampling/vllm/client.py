"""HTTP calls to `vllm serve`, many at a time, with errors that say what to do."""

import asyncio
import os
import weakref
from concurrent.futures import Future
from threading import Thread

import httpx

from rlhf.errors import TrainingError
from rlhf.runtime.event_loop import EventLoop
from rlhf.types import Record

RESUME = "Start it again, and go on with `rlhf resume` on the run's folder."


class ServerGone(TrainingError):
    """No answer came, or the answer is that its engine has died."""


class Refusal(TrainingError):
    def __init__(self, message: str, status: int = 0, reason: str = "") -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


class Client:
    def __init__(self, url: str, timeout: float, concurrency: int) -> None:
        address = httpx.URL(url.rstrip("/").removesuffix("/v1"))
        self.name = f"The vLLM server at {address.copy_with(userinfo=b'')}"
        self._timeout = timeout
        key = os.environ.get("VLLM_API_KEY")
        self._http = httpx.AsyncClient(
            base_url=address,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=timeout,
            # The server closes idle connections, and one that it closed just now would look like its death.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )
        self._slots = asyncio.Semaphore(concurrency)
        self._loop = EventLoop("vllm-client")
        # On a thread of its own, because the garbage collector may run on the loop's, which cannot wait for itself.
        weakref.finalize(self, Thread(target=self._loop.close, daemon=True).start).atexit = False

    def start(self, path: str, body: Record | None = None) -> Future[httpx.Response]:
        """A POST if it has a body. Cancelling closes the connection, and the server then drops the request."""
        return self._loop.submit(self._exchange(path, body))

    def call(self, path: str, body: Record | None = None) -> httpx.Response:
        return self.start(path, body).result()

    async def _exchange(self, path: str, body: Record | None) -> httpx.Response:
        try:
            async with self._slots:
                response = await self._http.request("GET" if body is None else "POST", path, json=body)
        except httpx.ReadTimeout:
            raise ServerGone(
                f"{self.name} did not answer {path} in {self._timeout:g} s. If it is only slow, raise "
                f"rollout.vllm.timeout. If not, end it. {RESUME}"
            ) from None
        except httpx.HTTPError as error:
            raise ServerGone(f"{self.name} has stopped answering ({type(error).__name__}). {RESUME}") from None
        if not response.is_success:
            status, reason = response.status_code, _reason(response)
            advice = f"Its log says more. {RESUME}" if response.is_server_error else ""
            raise Refusal(f"{self.name} answered {path} with HTTP {status}: {reason} {advice}".strip(), status, reason)
        return response


def _reason(response: httpx.Response) -> str:
    try:
        text = str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = response.text
    return " ".join(text.split())[:400].rstrip(".") + "."
