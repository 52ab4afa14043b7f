"""`EnvironmentPool`: loads what the `env` keys name, and hands out an environment for each episode."""

import asyncio
import contextlib
import functools
import math
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import cloudpickle
import torch

from rlhf.config.schema.env import EnvConfig
from rlhf.config.schema.fields import FROM_PYTHON
from rlhf.envs import gym
from rlhf.envs.base import Action, Environment, EnvironmentFailure, ResetResult, StepResult
from rlhf.envs.gym import ROUTING_COLUMN, ClassSpec, Route
from rlhf.envs.mcp import McpServer, Session
from rlhf.envs.program import InstanceHandle, Program, ProgramSpec, load_in_worker
from rlhf.envs.tools import (
    FaultLog,
    Function,
    Tool,
    ToolCall,
    ToolResult,
    account_of,
    answer,
    name_of,
    read_result,
    require_distinct_names,
)
from rlhf.errors import UserError
from rlhf.plugins import with_held_files
from rlhf.runtime.device import memory_capacity
from rlhf.runtime.event_loop import EventLoop
from rlhf.types import CHARS_PER_TOKEN, Messages, Record, Row
from rlhf.workers.calls import MethodCall, as_it_is, rng_by_episode
from rlhf.workers.failure import Failed, Failure
from rlhf.workers.hosts import ProcessWorker, ThreadWorker, Worker
from rlhf.workers.pool import CLOSING_SECONDS, MOST_WORKERS, ConcurrencyLimit, Lease, WorkerPool, within_file_limit
from rlhf.workers.process import ForkServer
from rlhf.workers.thread import SharedLoop, do_not_wait_for_executors

T = TypeVar("T")

MEMORY_SHARE = 0.25
"""Of the process's memory, the most that its workers take unless `env.workers` is set."""


@dataclass(frozen=True)
class ProgramPool:
    """A program that has been loaded, and its workers."""

    program: Program
    offer: ProgramSpec
    pool: WorkerPool
    is_isolated: bool


@dataclass(frozen=True)
class Parts:
    """What all of a run's episodes share."""

    config: EnvConfig
    programs: Sequence[ProgramPool]
    servers: Sequence[McpServer]
    faults: FaultLog


class EnvironmentPool:
    """Lives as long as the run. Whatever is wrong with the user's code or servers is a UserError here, at the start."""

    def __init__(self, config: EnvConfig, tools: Sequence[Function] = (), env: object = None) -> None:
        """`tools` and `env` are the arguments of `rlhf.train`."""
        self._config = config
        self._slots = ConcurrencyLimit(config.concurrency)
        self._episodes: set[asyncio.Task[object]] = set()
        self._pools: list[WorkerPool] = []
        self._fork_server: ForkServer | None = None
        self._servers = [McpServer(name, config, self._slots) for name in config.mcp]
        isolated, threaded = _programs(config, tools, env)
        with contextlib.ExitStack() as resources:
            if not threaded.is_empty:
                resources.enter_context(rng_by_episode())  # First, for a file with `from random import choice`.
                resources.callback(do_not_wait_for_executors)
                self._shared_loop = SharedLoop()
                resources.callback(self._shared_loop.stop)
            self._loop = EventLoop("environments")
            resources.callback(self._loop.close)
            resources.callback(lambda: self._loop.submit(self._shut_down()).result())
            self._parts = self._load(isolated, threaded)
            self._resources = resources.pop_all()

    @property
    def gives_rewards(self) -> bool:
        shapes = [shape for running in self._parts.programs for shape in running.offer.shapes.values()]
        return any(shape.is_gym or shape.has_get_reward for shape in shapes)

    @property
    def tools(self) -> list[Record]:
        """The schemas that an episode gets. Of several classes, this has the first one's."""
        return _tool_sets(self._parts)[0]

    def new(self, keeps_instance: bool = False, is_held_out: bool = False) -> Environment:
        """With `keeps_instance`, it has the instance for the rewards once it is closed."""
        return CombinedEnvironment(self._parts, keeps_instance, is_held_out)

    def run(self, coroutine: Coroutine[object, object, T]) -> Future[T]:
        """Runs an environment's coroutine on the thread that they all belong to."""
        return self._loop.submit(self._tracked(coroutine))

    def close(self) -> None:
        """Returns within seconds, whatever the user's code is doing."""
        self._resources.close()

    def _load(self, isolated: Program, threaded: Program) -> Parts:
        programs = []
        if not isolated.is_empty:
            load = with_held_files(functools.partial(load_in_worker, _pickled(isolated)))
            # What a library leaves open after a download, its games never use.
            self._fork_server = ForkServer(load, is_safe_to_fork=bool(isolated.name) and not isolated.tools)
            new_host = functools.partial(ProcessWorker, self._fork_server)
            programs.append(self.run(self._start(isolated, new_host, self._fork_server)).result())
        if not threaded.is_empty:
            new_thread = functools.partial(ThreadWorker, threaded.load(), self._shared_loop)
            programs.append(self.run(self._start(threaded, new_thread)).result())
        for start in [self.run(server.start()) for server in self._servers]:
            start.result()

        parts = Parts(self._config, programs, self._servers, FaultLog())
        for schemas in _tool_sets(parts):
            require_distinct_names(schemas)
        return parts

    async def _start(
        self, program: Program, new_host: Callable[[], Worker], server: ForkServer | None = None
    ) -> ProgramPool:
        config = self._config
        most = config.workers or MOST_WORKERS
        memory = math.inf if config.workers else MEMORY_SHARE * memory_capacity(torch.device("cpu"))
        pool = WorkerPool(new_host, within_file_limit(most, files_each=1) if server else most, memory, self._slots)
        self._pools.append(pool)

        lease = Lease(pool, 0, config.timeout)
        try:
            if server:
                await server.start()
            offer = cast(ProgramSpec, await lease.set_up(MethodCall("offer", as_it_is)))
        except Failed as failed:
            if failed.failure.kind == "raised UserError":
                raise UserError(failed.failure.message) from None
            raise UserError(f"{program.key}: setting it up {account_of(failed.failure)}") from None
        await lease.end(is_reusable=server is None)  # A worker that wrote schemas has imported transformers.
        return ProgramPool(program, offer, pool, is_isolated=server is not None)

    async def _tracked(self, coroutine: Coroutine[object, object, T]) -> T:
        task = asyncio.current_task()
        assert task is not None
        self._episodes.add(task)
        task.add_done_callback(self._episodes.discard)
        return await coroutine

    async def _shut_down(self) -> None:
        for task in self._episodes:
            task.cancel()
        if self._episodes:
            await asyncio.wait(self._episodes, timeout=CLOSING_SECONDS)
        await asyncio.gather(*(pool.close() for pool in self._pools), *(server.close() for server in self._servers))
        if self._fork_server:
            await self._fork_server.stop()


def _programs(config: EnvConfig, tools: Sequence[Function], env: object) -> tuple[Program, Program]:
    """What runs in worker processes, and what runs on threads. A library's game may need the main thread."""
    isolated, threaded = Program(name=config.name, kwargs=config.kwargs), Program(kwargs=config.kwargs)
    paths = [path for path in config.tools if path != FROM_PYTHON]
    path = config.path if env is None and config.path != FROM_PYTHON else None
    if config.isolate is False:
        threaded = replace(threaded, tools=paths, path=path)
    else:
        isolated = replace(isolated, tools=paths, path=path)
    if config.isolate:
        return replace(isolated, given_tools=tools, given_env=env), threaded
    return isolated, replace(threaded, given_tools=tools, given_env=env)


def _pickled(program: Program) -> bytes:
    try:
        return cloudpickle.dumps(program)
    except Exception as error:
        raise UserError(
            f"{program.key} cannot be sent to a worker process ({error}). Put it in a file, or leave env.isolate unset."
        ) from None


def _tool_sets(parts: Parts) -> list[list[Record]]:
    """An episode's schemas, for each class that it may get."""
    offers = [running.offer for running in parts.programs]
    functions = [schema for offer in offers for schema, _ in offer.functions]
    served = [schema for server in parts.servers for schema in server.schemas]
    methods = [[schema for schema, _ in shape.tools] for offer in offers for shape in offer.shapes.values()]
    return [functions + own + served for own in methods or [[]]]


class CombinedEnvironment:
    """Calls go to the tools. A turn without any goes to a Gym-style class, and otherwise ends the episode."""

    def __init__(self, parts: Parts, keeps_instance: bool, is_held_out: bool) -> None:
        self._parts = parts
        self._keeps_instance, self._is_held_out = keeps_instance, is_held_out
        self._max_chars = CHARS_PER_TOKEN * parts.config.max_observation_tokens
        self._tools: dict[str, Tool] = {}
        self._borrowed = contextlib.AsyncExitStack()
        self._shape: ClassSpec | None = None
        self._kept = InstanceHandle(None)
        self._is_whole = False  # Whether the last `reset` or `step` came to its end.
        self._has_terminated = False

    @property
    def instance(self) -> object:
        return self._kept.instance

    async def reset(self, messages: Messages, columns: Row, seed: int) -> ResetResult:
        seed %= 2**31  # NumPy's global generator, among others, takes no more.
        # Servers, then an instance, then workers for functions: in one order, so that no two wait for each other.
        sessions = [await self._borrowed.enter_async_context(server.session()) for server in self._parts.servers]
        runs = []
        for running in self._parts.programs:
            lease = Lease(running.pool, seed, self._parts.config.timeout)
            self._borrowed.push_async_callback(self._end_lease, lease)
            run = functools.partial(self._call_tools, lease)
            runs.append((running, lease, run))
            for schema, is_async in running.offer.functions:
                self._add_tool(Tool(schema, run, is_async))
        for running, lease, run in runs:
            if running.offer.shapes:
                self._running, self._lease = running, lease
                messages = await self._reset_instance(messages, columns, seed, run)
        for server, session in zip(self._parts.servers, sessions, strict=True):
            for schema in server.schemas:
                self._add_tool(Tool(schema, functools.partial(self._call_server, session)))
        self._is_whole = True
        return ResetResult(messages, [tool.schema for tool in self._tools.values()])

    async def step(self, action: Action) -> StepResult:
        self._is_whole = False
        if self._tools and (action.calls or action.malformed):
            at_once = self._parts.config.concurrency
            outcome = await answer(action, self._tools, self._max_chars, self._parts.faults, at_once)
        elif self._shape and self._shape.is_gym:
            read = functools.partial(gym.read_gym_step, max_chars=self._max_chars)
            outcome = await self._call_method("step", read, (action.text,))
        else:
            outcome = StepResult([], terminated=True)
        self._is_whole, self._has_terminated = True, outcome.terminated
        return outcome

    async def close(self) -> float | None:
        async with self._borrowed:
            if not (self._shape and self._is_whole):
                return None
            self._is_whole, reward = False, None
            if self._shape.has_get_reward:
                reward = await self._call_method("get_reward", gym.read_reward)
            elif self._shape.is_gym and not self._has_terminated:
                reward = 0.0  # With no reward at all it would go unscored, and stalling would cost nothing.
            if self._keeps_instance:
                self._kept = await self._keep_instance(self._shape.name)
            self._is_whole = True
            return reward

    def release(self) -> None:
        kept, self._kept = self._kept, InstanceHandle(None)
        kept.release()

    async def _end_lease(self, lease: Lease) -> None:
        await lease.end(is_reusable=self._is_whole)

    async def _reset_instance(
        self, messages: Messages, columns: Row, seed: int, run: Callable[..., Awaitable[list[ToolResult | Failure]]]
    ) -> Messages:
        shapes, route = self._running.offer.shapes, cast(Route, None)
        if None not in shapes:
            route = columns.get(ROUTING_COLUMN)
            columns = {name: value for name, value in columns.items() if name != ROUTING_COLUMN}
            if not isinstance(route, str) or route not in shapes:
                known = ", ".join(map(str, shapes))
                raise EnvironmentFailure(f"A row's `{ROUTING_COLUMN}` column is {route!r}, and not one of: {known}.")
        if self._running.program.name:
            columns = {"is_held_out": self._is_held_out}
        shape = self._shape = shapes[route]
        await _or_fail(f"{shape.name}()", self._lease.set_up(MethodCall("begin", as_it_is, (route,))))
        for schema, is_async in shape.tools:
            self._add_tool(Tool(schema, run, is_async))

        arguments = shape.reset_arguments(messages, columns, seed)
        if shape.is_gym:
            messages = messages + await self._call_method("reset", gym.read_gym_reset, kwargs=arguments)
        else:
            task = await self._call_method("reset", gym.read_trl_reset, kwargs=arguments)
            messages = gym.with_task(messages, task)
        if not any(message["role"] != "system" and message["content"] for message in messages):
            raise EnvironmentFailure(f"{shape.name}.reset gave no text, and there is no prompt from data.train.")
        return messages

    async def _keep_instance(self, name: str) -> InstanceHandle:
        if not self._running.is_isolated:
            return cast(InstanceHandle, await _or_fail(name, self._lease.call(MethodCall("lend", as_it_is))))
        copy = MethodCall("copy", as_it_is, (self._running.program.path,))
        return InstanceHandle(await _or_fail(f"Copying {name} for the rewards", self._lease.call(copy)))

    def _add_tool(self, tool: Tool) -> None:
        self._tools[name_of(tool.schema)] = tool

    async def _call_tools(self, lease: Lease, calls: Sequence[ToolCall]) -> list[ToolResult | Failure]:
        methods = {name_of(schema) for schema, _ in self._shape.tools} if self._shape else set()
        read = functools.partial(read_result, max_chars=self._max_chars)
        results = await lease.run(
            [
                MethodCall("method" if name in methods else "function", read, (name,), arguments)
                for name, arguments in calls
            ]
        )
        for (name, _), result in zip(calls, results, strict=True):
            if isinstance(result, Failure) and (lease.is_lost or result.blameless):
                subject = f"{self._shape.name}.{name}" if self._shape and name in methods else f"The tool `{name}`"
                raise EnvironmentFailure(f"{subject} {account_of(result)}", result.blameless)
        return results

    async def _call_server(self, session: Session, calls: Sequence[ToolCall]) -> list[ToolResult | Failure]:
        (call,) = calls
        try:
            return [read_result(await session(*call), self._max_chars)]
        except Failed as failed:
            return [failed.failure]

    async def _call_method(
        self, name: str, read: Callable[[object], T], args: tuple[object, ...] = (), kwargs: Row | None = None
    ) -> T:
        assert self._shape
        call = MethodCall("method", read, (name, *args), kwargs or {})
        return await _or_fail(f"{self._shape.name}.{name}", self._lease.call(call))


async def _or_fail(subject: str, call: Awaitable[T]) -> T:
    try:
        return await call
    except Failed as failed:
        raise EnvironmentFailure(f"{subject} {account_of(failed.failure)}", failed.failure.blameless) from None
