"""`EnvironmentPool`: loads what the `env` keys name, and hands out an environment for each episode."""

import asyncio
import contextlib
import functools
import math
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import TypeVar, cast

import cloudpickle
import torch

from rlhf.config.schema.env import EnvConfig
from rlhf.config.schema.fields import FROM_PYTHON
from rlhf.envs.base import Environment
from rlhf.envs.combined import CombinedEnvironment, Parts, ProgramPool
from rlhf.envs.mcp import McpServer
from rlhf.envs.program import Program, ProgramSpec, load_in_worker
from rlhf.envs.tools import FaultLog, Function, account_of, require_distinct_names
from rlhf.errors import UserError
from rlhf.plugins import with_held_files
from rlhf.runtime.device import memory_capacity
from rlhf.runtime.event_loop import EventLoop
from rlhf.types import Record
from rlhf.workers.calls import MethodCall, as_it_is
from rlhf.workers.failure import Failed
from rlhf.workers.generators import rng_by_episode
from rlhf.workers.hosts import ProcessWorker, ThreadWorker, Worker
from rlhf.workers.pool import CLOSING_SECONDS, MOST_WORKERS, ConcurrencyLimit, Lease, WorkerPool, within_file_limit
from rlhf.workers.process import ForkServer
from rlhf.workers.threads import SharedLoop, do_not_wait_for_executors

T = TypeVar("T")

MEMORY_SHARE = 0.25
"""Of the process's memory, the most that its workers take unless `env.workers` is set."""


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
