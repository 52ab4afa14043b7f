"""One episode's environment: the run's functions, its MCP servers and an instance of its class, together."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

from rlhf.config.schema.env import EnvConfig
from rlhf.envs import gym
from rlhf.envs.base import Action, EnvironmentFailure, ResetResult, StepResult
from rlhf.envs.gym import ROUTING_COLUMN, ClassSpec, Route
from rlhf.envs.mcp import McpServer, Session
from rlhf.envs.program import InstanceHandle, Program, ProgramSpec
from rlhf.envs.tools import (
    FaultLog,
    Tool,
    ToolCall,
    ToolResult,
    account_of,
    answer,
    name_of,
    read_result,
)
from rlhf.types import CHARS_PER_TOKEN, Messages, Row
from rlhf.workers.calls import MethodCall, as_it_is
from rlhf.workers.failure import Failed, Failure
from rlhf.workers.pool import Lease, WorkerPool

T = TypeVar("T")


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
