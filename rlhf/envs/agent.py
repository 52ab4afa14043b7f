"""Runs the user's agent for each episode, on a worker that it has to itself, and ends one that has stalled."""

import asyncio
import contextlib
import functools
import math
import os
import sys
import urllib.request
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NoReturn, cast

from rlhf.config.schema.env import EnvConfig, split_command
from rlhf.endpoint.calls import Call
from rlhf.envs.agent_program import AgentProgram, address_variables, client_variables
from rlhf.envs.base import EnvironmentFailure
from rlhf.envs.gym import read_reward
from rlhf.envs.pool import fork_server, memory_for_workers
from rlhf.runtime.event_loop import EventLoop
from rlhf.types import Row
from rlhf.workers.calls import CallBatch, EpisodeRng, MethodCall
from rlhf.workers.failure import Failure
from rlhf.workers.pool import (
    COMPUTING_AT_ONCE,
    MOST_WORKERS,
    POLL_SECONDS,
    ConcurrencyLimit,
    ProcessWorker,
    Worker,
    WorkerPool,
    within_file_limit,
)
from rlhf.workers.thread import SharedLoop, ThreadWorker, user_threads

LOOKS = 10
"""How often an agent is looked at within `env.timeout`."""
NO_KEY = "rlhf-none"
"""A worker's OPENAI_API_KEY. With the user's, a client that is given nothing would send every prompt to OpenAI."""
NO_TRACES = "OPENAI_AGENTS_DISABLE_TRACING"
"""Without it, the Agents SDK uploads each episode to OpenAI."""


@dataclass
class Activity:
    """How an agent is getting on with the model. Other threads keep it up to date."""

    waiting: set[Call] = field(default_factory=set)
    """Its open calls."""
    replies: int = 0

    @property
    def has_begun(self) -> bool:
        return bool(self.waiting or self.replies)


class AgentPool:
    """Lives as long as the run. An agent that cannot be loaded is a UserError here, at the start."""

    def __init__(self, config: EnvConfig, given: Callable[..., object] | None, base_url: str) -> None:
        """`given` is the argument of `rlhf.train`."""
        is_isolated = bool(config.command) or (given is None if config.isolate is None else config.isolate)
        program = AgentProgram(config.agent, given, split_command(config.command), config.cwd)
        self._timeout, self._is_command = config.timeout, bool(config.command)
        self._starts = asyncio.Semaphore(COMPUTING_AT_ONCE)
        self._shared_loop: SharedLoop | None = None
        self._redirection = {} if is_isolated else address_variables(base_url)
        """Keeps a client in the trainer's process, if it is given no address, from sending the prompts to OpenAI."""
        new_worker: Callable[[], Worker]
        with contextlib.ExitStack() as resources:
            resources.enter_context(_with_variables(_keeping_episodes_here()))
            resources.enter_context(_restoring(client_variables(base_url, NO_KEY)))  # An agent may set its key too.
            self._loop = resources.enter_context(contextlib.closing(EventLoop("agents")))
            if is_isolated:
                server = fork_server(program.key, program.load, variables=client_variables(base_url, NO_KEY))
                resources.callback(lambda: self._loop.submit(server.stop()).result())
                self._loop.submit(server.start()).result()
                new_worker = functools.partial(ProcessWorker, server)
            else:
                self._shared_loop = resources.enter_context(user_threads())
                with _with_variables(self._redirection):  # Its file may make a client.
                    new_worker = functools.partial(ThreadWorker, program.load(), self._shared_loop)
            most = config.workers or MOST_WORKERS
            most = within_file_limit(min(most, config.concurrency or most), files_each=1)
            self._workers = WorkerPool(new_worker, most, memory_for_workers(config), ConcurrencyLimit(None))
            resources.callback(lambda: self._loop.submit(self._workers.close()).result())
            resources.callback(self._loop.cancel_all)
            self._resources = resources.pop_all()

    def play(self, arguments: tuple[Row, str, str], seed: int, activity: Activity) -> Future[float | None]:
        """Gives the agent's reward, or raises EnvironmentFailure."""
        os.environ.update(self._redirection)  # Only now, since rewards load after this pool, and may ask OpenAI.
        batch = CallBatch([MethodCall("run", arguments, read=read_reward)], EpisodeRng(seed), timeout=math.inf)
        return self._loop.submit(self._play(batch, activity))

    def close(self) -> None:
        """Returns within seconds, whatever the agents are doing."""
        self._resources.close()

    async def _play(self, batch: CallBatch, activity: Activity) -> float | None:
        async with self._starts:  # All at once, they would slow each other down until they passed their time limit.
            worker = await self._workers.take()
            if failure := await worker.start():
                await self._fail(worker, failure)
            running = asyncio.create_task(self._run(worker, batch, activity))
            while not (running.done() or activity.has_begun):
                await asyncio.wait([running], timeout=POLL_SECONDS)
                if not (self._is_command or worker.is_computing()):  # A command's work is in other processes.
                    break
            if not worker.batches_run:  # The pool may be full before any episode has ended.
                worker.measure_memory(with_children=self._is_command)
            worker.batches_run += 1
        memory_at_work = worker.memory
        result = await running
        if isinstance(result, Failure):
            await self._fail(worker, result)
        worker.memory = max(worker.memory, memory_at_work)
        await self._workers.give_back(worker)
        return cast(float | None, result)

    async def _fail(self, worker: Worker, failure: Failure) -> NoReturn:
        await self._workers.discard(worker)
        raise EnvironmentFailure(f"The agent {failure}", failure.blameless)

    async def _run(self, worker: Worker, batch: CallBatch, activity: Activity) -> object:
        """The time limit is on what the agent does between replies, so the worker itself has none."""
        running = asyncio.create_task(worker.run(batch))
        idle_looks, replies = 0, 0
        while idle_looks < LOOKS:
            await asyncio.wait([running], timeout=self._timeout / LOOKS)
            if running.done():
                return running.result()[0]
            # Waiting for the model is not its fault. A refused call does not count, or it could try again for ever.
            idle_looks = idle_looks + (not activity.waiting) if activity.replies == replies else 0
            replies = activity.replies
        running.cancel()
        await asyncio.wait([running])
        if self._shared_loop:
            await self._shared_loop.replace_if_blocked(self._timeout)
        return Failure("timeout", f"neither called the model nor ended within env.timeout of {self._timeout:g} s")


def _keeping_episodes_here() -> dict[str, str]:
    """Variables for the trainer's threads, and for the workers that it starts."""
    variables, proxies = {}, urllib.request.getproxies_environment()
    if proxies and proxies.get("no") != "*":  # A client would send even its calls to this machine through the proxy.
        variables["no_proxy"] = ",".join(filter(None, [proxies.get("no"), "127.0.0.1"]))
    if NO_TRACES not in os.environ:
        variables[NO_TRACES] = "1"
        if sdk := sys.modules.get("agents.tracing"):  # It reads the variable once, and may have been used already.
            sdk.set_tracing_disabled(True)
    return variables


@contextlib.contextmanager
def _with_variables(variables: dict[str, str]) -> Iterator[None]:
    with _restoring(variables):
        os.environ.update(variables)
        yield


@contextlib.contextmanager
def _restoring(names: Collection[str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in names if name in os.environ}
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)
