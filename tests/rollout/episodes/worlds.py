"""Environments and tools for the tests of episodes."""

import os
import random
import signal
import time

import psutil


class Walk:
    """Its rewards, observations and length all depend on what the policy writes."""

    def reset(self, seed=None):
        self.total = seed % 5
        return f"Start at {self.total}.", {}

    def step(self, action):
        step = sum(action.encode()) % 4
        self.total += step
        return "x" * step + f"At {self.total}.", step / 2 - 0.25, self.total % 3 == 0, False, {}


class ShakyWalk(Walk):
    """Fails to start on some seeds, and dies on some actions. Its speed and its process's death change no result."""

    def reset(self, seed=None):
        if seed % 4 == 2:
            raise RuntimeError("no board")
        return super().reset(seed)

    def step(self, action):
        if os.environ.get("WALK_IS_SLOW"):
            time.sleep(random.SystemRandom().random() / 20)
        if os.path.exists(os.environ.get("WALK_DIES_AFTER", "")):
            # The trainer is the parent of the guard that leads this session.
            os.kill(psutil.Process(os.getsid(0)).ppid(), signal.SIGKILL)
        if sum(action.encode()) % 11 == 1:
            raise RuntimeError("fell off")
        return super().step(action)


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Two.
    """
    return a + b


def echo(times: int) -> str:
    """Echoes.

    Args:
        times: How often.
    """
    return "<|end|>" * times


class Counter:
    def reset(self, **row):
        self.count = 0
        return " Count."

    def up(self) -> int:
        """Counts."""
        self.count += 1
        return self.count

    def get_reward(self):
        return self.count / 2


def counted(completions, environments, **_):
    return [environment.count for environment in environments]
