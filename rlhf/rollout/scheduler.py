"""Plays many episodes at once, so that the sampler works for some while others wait for their environments."""

import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar, cast

from rlhf.sampling.base import Sampler, SamplingRequest
from rlhf.types import Completion, Episode

T = TypeVar("T")

Steps = Generator[SamplingRequest | Future, Completion | None, T]
"""Code that yields whatever it has to wait for. It is resumed with a request's completion, or once a future is done."""


def sampled(request: SamplingRequest) -> Steps[Completion]:
    return cast(Completion, (yield request))


def awaited(future: Future[T]) -> Steps[T]:
    yield future
    return future.result()


class EpisodeScheduler:
    """Everything but the futures' own work happens on the caller's thread."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._ready: SimpleQueue[tuple[int, Completion | None]] = SimpleQueue()
        """The episodes that can go on, by index."""
        self._requests: dict[SamplingRequest, int] = {}
        self._futures: dict[int, Future] = {}
        self.env_seconds = 0.0
        """For how long at least one episode was waiting for its environment."""

    def play(self, episodes: Sequence[Steps[Episode]]) -> Iterator[tuple[int, Episode]]:
        """Yields each episode with its index as soon as it ends."""
        for index in range(len(episodes)):
            self._ready.put((index, None))
        self._sampler.load_weights()
        try:
            while self._requests or self._futures or not self._ready.empty():
                index, answer = self._next_ready()
                try:
                    self._start(index, episodes[index].send(answer))
                except StopIteration as end:
                    yield index, end.value
        finally:
            self._sampler.release()

    def _next_ready(self) -> tuple[int, Completion | None]:
        """Samples until some episode can go on. With nothing to sample, it sleeps until then."""
        start = time.perf_counter()
        while self._requests and self._ready.empty():
            for request, completion in self._sampler.step():
                self._ready.put((self._requests.pop(request), completion))
        index, answer = self._ready.get()
        if self._futures:
            self.env_seconds += time.perf_counter() - start
        self._futures.pop(index, None)
        return index, answer

    def _start(self, index: int, wanted: SamplingRequest | Future) -> None:
        if isinstance(wanted, SamplingRequest):
            self._requests[wanted] = index
            self._sampler.submit(wanted)
        else:
            self._futures[index] = wanted
            wanted.add_done_callback(lambda _: self._ready.put((index, None)))
