"""The processes of a run, as Accelerate found them."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import NoReturn, TypeVar, cast

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env

from rlhf.errors import Interrupted, TrainingError, UserError
from rlhf.runtime.distributed.failures import join_ranks
from rlhf.runtime.distributed.launcher import require_supported_launch

T = TypeVar("T")

# One process may sample or score for much longer than another, and a collective waits for the slowest.
COLLECTIVE_TIMEOUT = timedelta(hours=2)


def _wants_cpu(device: str) -> bool:
    """Unless told, Accelerate lets each of several CPU processes believe that it is the only one."""
    several = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if device == "cpu" and (several or "LOCAL_RANK" in os.environ):
        return True
    return parse_flag_from_env("ACCELERATE_USE_CPU") or (several and not torch.cuda.is_available())


class Processes:
    def __init__(self, device: str = "auto", group: dist.ProcessGroup | None = None) -> None:
        """`device` is `train.device`. Under a launcher, the first one made decides where the processes join.

        With a `group` it stands for that group's processes only, and counts ranks within it.
        """
        join_ranks()
        require_supported_launch()
        self._state = PartialState(cpu=_wants_cpu(device), timeout=COLLECTIVE_TIMEOUT)
        self.device: torch.device = self._state.device
        self.is_launched = self._state.backend is not None
        self.group = group
        self.rank: int = group.rank() if group else self._state.process_index
        self.count: int = group.size() if group else self._state.num_processes
        self.is_main = self.rank == 0
        self._shared_error: int | None = None

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        """The main process's value, or that of the rank `source`."""
        values = [value]
        if self.count > 1:
            dist.broadcast_object_list(values, group=self.group, group_src=source)
        return values[0]

    def wait(self) -> None:
        self.gather(None)

    def on_main(self, action: Callable[[], T]) -> T:
        """Runs on the main process alone. All get its result, or raise its error, so none is left waiting."""
        result, failure = self.broadcast(_attempt(action) if self.is_main else (None, None))
        if failure:
            self.raise_on_all(failure)
        return cast(T, result)

    def on_each(self, action: Callable[[], T]) -> T:
        """Runs on every process, and returns its own result. If it fails on any, all raise the first error."""
        result, failure = None, None
        try:
            result = action()
        except (UserError, TrainingError) as error:
            failure = error
        for shared in filter(None, self.gather(failure)):
            self.raise_on_all(shared)
        return cast(T, result)

    def all_raised(self, error: Exception) -> bool:
        """Whether every process is handling this error, so that they can still work together."""
        return self.count == 1 or id(error) == self._shared_error

    def raise_on_all(self, error: Exception) -> NoReturn:
        """For an error that every process has come to."""
        self._shared_error = id(error)  # The error itself would keep the models of its traceback in memory.
        raise error


def _attempt(action: Callable[[], T]) -> tuple[T | None, Exception | None]:
    try:
        return action(), None
    except (UserError, TrainingError, Interrupted) as error:
        return None, error
    except OSError as error:
        return None, TrainingError(
            f"Could not write the run's files: {error}. Its checkpoints are intact. If the disk is full, "
            "make room and run `rlhf resume` on its folder."
        )
