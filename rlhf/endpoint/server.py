"""The HTTP server. It checks requests on a thread of its own, and hands each on as a `Call`."""

import asyncio
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import uvicorn
from pydantic_core import from_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from rlhf.config.schema.inference import is_loopback
from rlhf.endpoint.calls import ApiError, Call, Delta, Event, Reply
from rlhf.endpoint.chat_completions import ChatCompletion
from rlhf.endpoint.responses import ModelResponse
from rlhf.types import Record

Handler = Callable[[Call], object]
Api = ChatCompletion | ModelResponse

MAX_BODY_BYTES = 32 * 2**20
KEEP_ALIVE_SECONDS = 600
"""Longer than clients keep a connection, so that none sends a request on one that is just being closed."""
BACKLOG = 4096

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Endpoint:
    def __init__(
        self, route: Callable[[str], Handler | None], model_name: str, host: str = "127.0.0.1", port: int = 0
    ) -> None:
        """`route` gives the handler for an API key, or None for a wrong one. Neither of them may block.

        Port 0 is any that is free. One that cannot be had raises OSError.
        """
        self._route = route
        self._model = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "rlhf"}
        self._open: set[Call] = set()

        is_ipv6 = ":" in host
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each reply would wait for an ACK.
        listener.listen(BACKLOG)
        self.base_url = f"http://{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}/v1"

        routes = [
            Route("/v1/chat/completions", partial(self._create, ChatCompletion), methods=["POST"]),
            Route("/v1/responses", partial(self._create, ModelResponse), methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
        ]
        errors = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _error_response)
        config = uvicorn.Config(
            Starlette(routes=routes, exception_handlers=errors),
            log_config=None,
            log_level="error",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="endpoint", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        for call in self._open.copy():
            call.fail(ApiError("The server is shutting down.", 503))
        self._thread.join()

    async def _models(self, request: Request) -> Response:
        self._handler_for(request)
        return JSONResponse(self._model if request.path_params else {"object": "list", "data": [self._model]})

    async def _create(self, kind: type[Api], request: Request) -> Response:
        handler = self._handler_for(request)
        body = await _read_json(request)
        # Decoding pictures would hold others up.
        api: Api = await asyncio.to_thread(lambda: kind(body, str(self._model["id"])))
        retries = request.headers.get("x-stainless-retry-count", "")
        return _Answer(api, handler, self._open, int(retries) if retries.isdecimal() and len(retries) < 9 else 0)

    def _handler_for(self, request: Request) -> Handler:
        """Browsers name the page in `Origin`. A page whose own name was pointed at this machine shows in `Host`."""
        if "origin" in request.headers:
            raise ApiError("Web pages may not use this server.", 403)
        if not is_loopback(_host_name(request.headers.get("host", ""))) and self._route(""):
            raise ApiError("Without an API key, this server answers only as localhost. Set serve.api_key_env.", 403)
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        handler = self._route(key.strip() if scheme.lower() == "bearer" else "")
        if handler is None:
            message = "The API key is missing, wrong or no longer valid. Send it as 'Authorization: Bearer KEY'."
            raise ApiError(message, 401, "invalid_api_key")
        return handler


class _Answer(Response):
    """Waits for a call's events, and watches its client meanwhile."""

    def __init__(self, api: Api, handler: Handler, open_calls: set[Call], retries: int) -> None:
        super().__init__()
        self._api, self._handler, self._open_calls = api, handler, open_calls
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._call = Call(api.request, self._deliver, retries)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watching = asyncio.create_task(self._watch(receive))
        self._open_calls.add(self._call)
        try:
            self._handler(self._call)
            event = await self._events.get()  # The status waits for it, so that a stream can be refused too.
            if isinstance(event, ApiError):
                await _as_response(event)(scope, receive, send)
            elif isinstance(event, Reply) and not self._call.request.stream:
                await JSONResponse(self._api.whole(event))(scope, receive, send)
            else:
                await self._stream(event, send)
        finally:
            watching.cancel()
            self._open_calls.remove(self._call)
            self._call.is_abandoned |= not self._call.is_answered

    async def _stream(self, event: Event, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        text = "".join(self._api.opening())
        while True:
            text += "".join(self._api.events(event))
            goes_on = isinstance(event, Delta)
            await send({"type": "http.response.body", "body": text.encode(), "more_body": goes_on})
            if not goes_on:
                return
            text, event = "", await self._events.get()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._call.is_abandoned = not self._call.is_answered
        self._events.put_nowait(ApiError("The client has left."))

    def _deliver(self, event: Event) -> None:
        with suppress(RuntimeError):  # The server has been closed.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)


async def _read_json(request: Request) -> Record:
    # Of all types, a page can post only those of forms and of plain text without asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("The body must be JSON, with the header 'Content-Type: application/json'.", 415)
    declared, body = int(request.headers.get("content-length", 0)), bytearray()
    async for piece in request.stream():
        body += piece
        if max(declared, len(body)) > MAX_BODY_BYTES:
            raise ApiError(f"The request is over {MAX_BODY_BYTES // 2**20} MiB. Send less.", 413, "request_too_large")
    try:
        fields = from_json(body, allow_inf_nan=False)  # It also refuses half characters and endless nesting.
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError("The body must be a JSON object.")
    return fields


def _host_name(header: str) -> str:
    return header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        offered = "POST /v1/chat/completions, POST /v1/responses and GET /v1/models"
        error = ApiError(f"{error.detail}. This server has {offered}.", error.status_code)
    return _as_response(error if isinstance(error, ApiError) else ApiError("The server failed. See its log.", 500))


def _as_response(error: ApiError) -> Response:
    return JSONResponse({"error": error.as_json()}, error.status)
