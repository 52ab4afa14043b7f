"""Lets a rollout go on after the engine has run out of memory."""

import gc
import logging

from rlhf.runtime.allocator import release_cached_memory
from rlhf.runtime.out_of_memory import is_out_of_memory
from rlhf.sampling.engine.engine import Engine
from rlhf.sampling.base import Finished, Request

logger = logging.getLogger(__name__)


class RetryingEngine:
    """Starts the open requests again with a smaller cache. Their random numbers are their own, so they end the same.

    A step joins no collective, so one process can do this alone.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self.name = engine, engine.name
        self._open: dict[Request, None] = {}
        """In the order in which they came."""

    def load_weights(self) -> None:
        self._engine.load_weights()

    def submit(self, request: Request) -> None:
        self._open[request] = None
        self._engine.submit(request)

    def step(self) -> Finished:
        while (finished := self._try_step()) is None:
            logger.warning("Out of memory while sampling. Trying again, and going on, with half the cache.")
            gc.collect()
            release_cached_memory(self._engine.device)
            for request in self._open:
                self._engine.submit(request)
        for request, _ in finished:
            del self._open[request]
        return finished

    def release(self) -> None:
        self._open.clear()
        self._engine.release()

    def _try_step(self) -> Finished | None:
        try:
            return self._engine.step()
        except Exception as error:
            if not is_out_of_memory(error) or not self._engine.can_shrink:
                raise
        self._engine.shrink()
        return None
