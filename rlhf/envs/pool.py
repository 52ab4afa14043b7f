"""Loads what the `env` keys name, and hands each episode an environment that combines it all."""

import asyncio
import contextlib
import functools
import math
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import torch

from rlhf.config.schema.env import EnvConfig
from rlhf.config.schema.fields import FROM_PYTHON
from rlhf.envs import gym
from rlhf.envs.base import Action, Environment, EnvironmentFailure, ResetResult, StepResult
from rlhf.envs.gym import ROUTING_COLUMN, ClassSpec, Route
from rlhf.envs.mcp import McpServer, Session
from rlhf.envs.program import InstanceHandle, Program, ProgramSpec, load_in_worker
from rlhf.envs.tools import FaultLog, Function, Tool, ToolCall, ToolResult, account_of, answer, name_of, read_result
from rlhf.errors import UserError
from rlhf.runtime.device import memory_capacity
from rlhf.runtime.event_loop import EventLoop
from rlhf.types import CHARS_PER_TOKEN, Messages, Record, Row
from rlhf.workers.calls import MethodCall, as_it_is
from rlhf.workers.failure import Failed, Failure
from rlhf.workers.pool import (
    CLOSING_SECONDS,
    MOST_WORKERS,
    ConcurrencyLimit,
    Lease,
    ProcessWorker,
    Worker,
    WorkerPool,
    within_file_limit,
)
from rlhf.workers.process import ForkServer
from rlhf.workers.thread import ThreadWorker, user_threads
from rlhf.workers.user_code import for_worker

T = TypeVar("T")

MEMORY_SHARE = 0.25
"""Of the process's memory, the most that its workers take unless `env.workers` is set."""


@dataclass(frozen=True)
class ProgramPool:
    """A program that has been loaded, and its workers."""

    program: Program
    spec: ProgramSpec
    pool: WorkerPool
    is_isolated: bool


class EnvironmentPool:
    """Lives as long as the run. Whatever is wrong with the user's code or servers is a UserError here, at the start."""

    def __init__(self, config: EnvConfig, tools: Sequence[Function] = (), env: object = None) -> None:
        """`tools` and `env` are the arguments of `rlhf.train`."""
        self.config = config
        self.faults = FaultLog()
        self.programs: list[ProgramPool] = []
        self._slots = ConcurrencyLimit(config.concurrency)
        self.servers = [McpServer(name, config, self._slots) for name in config.mcp]
        self._episodes: set[asyncio.Task[object]] = set()
        self._pools: list[WorkerPool] = []
        self._fork_server: ForkServer | None = None
        isolated, threaded = _programs(config, tools, env)
        with contextlib.ExitStack() as resources:
            if not threaded.is_empty:  # First, for a file with `from random import choice`.
                self._shared_loop = resources.enter_context(user_threads())
            self._loop = EventLoop("environments")
            resources.callback(self._loop.close)
            resources.callback(lambda: self._loop.submit(self._shut_down()).result())
            self._load(isolated, threaded)
            self._resources = resources.pop_all()

    @property
    def gives_rewards(self) -> bool:
        classes = [cls for running in self.programs for cls in running.spec.classes.values()]
        return any(cls.is_gym or cls.has_get_reward for cls in classes)

    @property
    def tools(self) -> list[Record]:
        """The schemas that an episode gets. Of several classes, this has the first one's."""
        return self._tool_sets()[0]

    def new(self, keeps_instance: bool = False, is_held_out: bool = False) -> Environment:
        """With `keeps_instance`, it has the instance for the rewards once it is closed."""
        return CombinedEnvironment(self, keeps_instance, is_held_out)

    def run(self, coroutine: Coroutine[object, object, T]) -> Future[T]:
        """Runs an environment's coroutine on the thread that they all belong to."""
        return self._loop.submit(self._tracked(coroutine))

    def close(self) -> None:
        """Returns within seconds, whatever the user's code is doing."""
        self._resources.close()

    def _load(self, isolated: Program, threaded: Program) -> None:
        if not isolated.is_empty:
            server = self._fork_server = _fork_server(isolated)
            self.run(self._start(isolated, functools.partial(ProcessWorker, server), server)).result()
        if not threaded.is_empty:
            new_thread = functools.partial(ThreadWorker, threaded.load(), self._shared_loop)
            self.run(self._start(threaded, new_thread, None)).result()
        for start in [self.run(server.start()) for server in self.servers]:
            start.result()

        for schemas in self._tool_sets():
            names = [name_of(schema) for schema in schemas]
            for name in names:
                if names.count(name) > 1:
                    raise UserError(
                        f"Two of the tools in env.tools, env.path and env.mcp are called `{name}`. Rename one."
                    )

    def _tool_sets(self) -> list[list[Record]]:
        """An episode's schemas, for each class that it may get."""
        specs = [running.spec for running in self.programs]
        functions = [schema for spec in specs for schema, _ in spec.functions]
        served = [schema for server in self.servers for schema in server.schemas]
        methods = [[schema for schema, _ in cls.tools] for spec in specs for cls in spec.classes.values()]
        return [functions + own + served for own in methods or [[]]]

    async def _start(self, program: Program, new_worker: Callable[[], Worker], server: ForkServer | None) -> None:
        config = self.config
        most = config.workers or MOST_WORKERS
        memory = math.inf if config.workers else MEMORY_SHARE * memory_capacity(torch.device("cpu"))
        pool = WorkerPool(new_worker, within_file_limit(most, files_each=1) if server else most, memory, self._slots)
        self._pools.append(pool)

        lease = Lease(pool, 0, config.timeout)
        try:
            if server:
                await server.start()
            spec = cast(ProgramSpec, await lease.set_up(MethodCall("spec", as_it_is)))
        except Failed as failed:
            if failed.failure.kind == "raised UserError":
                raise UserError(failed.failure.message) from None
            raise UserError(f"{program.key}: setting it up {account_of(failed.failure)}") from None
        await lease.end(is_reusable=server is None)  # A worker that wrote schemas has imported transformers.
        self.programs.append(ProgramPool(program, spec, pool, is_isolated=server is not None))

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
        await asyncio.gather(*(pool.close() for pool in self._pools), *(server.close() for server in self.servers))
        if self._fork_server:
            await self._fork_server.stop()


class CombinedEnvironment:
    """Calls go to the tools. A turn without any goes to a Gym-style class, and otherwise ends the episode."""

    def __init__(self, pool: EnvironmentPool, keeps_instance: bool, is_held_out: bool) -> None:
        self._pool = pool
        self._keeps_instance, self._is_held_out = keeps_instance, is_held_out
        self._max_chars = CHARS_PER_TOKEN * pool.config.max_observation_tokens
        self._tools: dict[str, Tool] = {}
        self._borrowed = contextlib.AsyncExitStack()
        self._class: ClassSpec | None = None
        self._handle = InstanceHandle(None)
        self._is_whole = False  # Whether the last `reset` or `step` came to its end.
        self._has_terminated = False

    @property
    def instance(self) -> object:
        return self._handle.instance

    async def reset(self, messages: Messages, columns: Row, seed: int) -> ResetResult:
        seed %= 2**31  # NumPy's global generator, among others, takes no more.
        # Servers, then an instance, then workers for functions: in one order, so that no two wait for each other.
        sessions = [await self._borrowed.enter_async_context(server.session()) for server in self._pool.servers]
        runs = []
        for running in self._pool.programs:
            lease = Lease(running.pool, seed, self._pool.config.timeout)
            self._borrowed.push_async_callback(self._end_lease, lease)
            run = functools.partial(self._call_tools, lease)
            runs.append((running, lease, run))
            for schema, is_async in running.spec.functions:
                self._add_tool(Tool(schema, run, is_async))
        for running, lease, run in runs:
            if running.spec.classes:
                self._running, self._lease = running, lease
                messages = await self._reset_instance(messages, columns, seed, run)
        for server, session in zip(self._pool.servers, sessions, strict=True):
            for schema in server.schemas:
                self._add_tool(Tool(schema, functools.partial(self._call_server, session)))
        self._is_whole = True
        return ResetResult(messages, [tool.schema for tool in self._tools.values()])

    async def step(self, action: Action) -> StepResult:
        self._is_whole = False
        if self._tools and (action.calls or action.malformed):
            at_once = self._pool.config.concurrency
            result = await answer(action, self._tools, self._max_chars, self._pool.faults, at_once)
        elif self._class and self._class.is_gym:
            read = functools.partial(gym.read_gym_step, max_chars=self._max_chars)
            result = await self._call_method("step", read, (action.text,))
        else:
            result = StepResult([], terminated=True)
        self._is_whole, self._has_terminated = True, result.terminated
        return result

    async def close(self) -> float | None:
        async with self._borrowed:
            if not (self._class and self._is_whole):
                return None
            self._is_whole, reward = False, None
            if self._class.has_get_reward:
                reward = await self._call_method("get_reward", gym.read_reward)
            elif self._class.is_gym and not self._has_terminated:
                reward = 0.0  # With no reward at all it would go unscored, and stalling would cost nothing.
            if self._keeps_instance:
                self._handle = await self._keep_instance(self._class.name)
            self._is_whole = True
            return reward

    def release(self) -> None:
        handle, self._handle = self._handle, InstanceHandle(None)
        handle.release()

    async def _end_lease(self, lease: Lease) -> None:
        await lease.end(is_reusable=self._is_whole)

    async def _reset_instance(
        self, messages: Messages, columns: Row, seed: int, run: Callable[..., Awaitable[list[ToolResult | Failure]]]
    ) -> Messages:
        classes, route = self._running.spec.classes, cast(Route, None)
        if None not in classes:
            route = columns.get(ROUTING_COLUMN)
            columns = {name: value for name, value in columns.items() if name != ROUTING_COLUMN}
            if not isinstance(route, str) or route not in classes:
                known = ", ".join(map(str, classes))
                raise EnvironmentFailure(f"A row's `{ROUTING_COLUMN}` column is {route!r}, and not one of: {known}.")
        if self._running.program.name:
            columns = {"is_held_out": self._is_held_out}
        cls = self._class = classes[route]
        await _or_fail(f"{cls.name}()", self._lease.set_up(MethodCall("begin", as_it_is, (route,))))
        for schema, is_async in cls.tools:
            self._add_tool(Tool(schema, run, is_async))

        arguments = cls.reset_arguments(messages, columns, seed)
        if cls.is_gym:
            messages = messages + await self._call_method("reset", gym.read_gym_reset, kwargs=arguments)
        else:
            task = await self._call_method("reset", gym.read_trl_reset, kwargs=arguments)
            messages = gym.with_task(messages, task)
        if not any(message["role"] != "system" and message["content"] for message in messages):
            raise EnvironmentFailure(f"{cls.name}.reset gave no text, and there is no prompt from data.train.")
        return messages

    async def _keep_instance(self, name: str) -> InstanceHandle:
        if not self._running.is_isolated:
            return cast(InstanceHandle, await _or_fail(name, self._lease.call(MethodCall("lend", as_it_is))))
        copy = MethodCall("copy", as_it_is, (self._running.program.path,))
        return InstanceHandle(await _or_fail(f"Copying {name} for the rewards", self._lease.call(copy)))

    def _add_tool(self, tool: Tool) -> None:
        self._tools[name_of(tool.schema)] = tool

    async def _call_tools(self, lease: Lease, calls: Sequence[ToolCall]) -> list[ToolResult | Failure]:
        methods = {name_of(schema) for schema, _ in self._class.tools} if self._class else set()
        read = functools.partial(read_result, max_chars=self._max_chars)
        results = await lease.run(
            [
                MethodCall("method" if name in methods else "function", read, (name,), arguments)
                for name, arguments in calls
            ]
        )
        for (name, _), result in zip(calls, results, strict=True):
            if isinstance(result, Failure) and (lease.is_lost or result.blameless):
                subject = f"{self._class.name}.{name}" if self._class and name in methods else f"The tool `{name}`"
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
        assert self._class
        call = MethodCall("method", read, (name, *args), kwargs or {})
        return await _or_fail(f"{self._class.name}.{name}", self._lease.call(call))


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


def _fork_server(program: Program) -> ForkServer:
    try:
        load = for_worker(program.load)
    except Exception as error:
        raise UserError(
            f"{program.key} cannot be sent to a worker process ({error}). Put it in a file, or leave env.isolate unset."
        ) from None
    # What a library leaves open after a download, its games never use.
    return ForkServer(functools.partial(load_in_worker, load), is_safe_to_fork=bool(program.name) and not program.tools)


async def _or_fail(subject: str, call: Awaitable[T]) -> T:
    try:
        return await call
    except Failed as failed:
        raise EnvironmentFailure(f"{subject} {account_of(failed.failure)}", failed.failure.blameless) from None
