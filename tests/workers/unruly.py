"""A tool and environments that do whatever they are told, to the process that they run in."""

import asyncio
import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time

import numpy as np

NAMES = {module.__name__: module for module in (asyncio, os, random, signal, subprocess, sys, time)} | {"np": np}


def swallow():
    while True:
        try:
            time.sleep(600)
        except BaseException:
            continue


def meet(folder, count):
    """Returns once `count` processes are in it at the same time."""
    open(os.path.join(folder, str(os.getpid())), "w").close()
    while len(os.listdir(folder)) < count:
        time.sleep(0.01)
    return "met"


def run(code: str):
    """Runs.

    Args:
        code: An expression.
    """
    return eval(code, NAMES | {"swallow": swallow, "meet": meet})


class Game:
    def __init__(self):
        self.drawn_when_made = random.random()
        self.database, self.lock = sqlite3.connect(":memory:"), threading.Lock()

    def reset(self):
        self.moves = 0
        return f"{self.drawn_when_made} {random.random()}", {}

    def step(self, action):
        self.moves += 1
        return str(run(action)), self.moves, False, False, {}


class Desk:
    def reset(self):
        self.meeting = asyncio.Barrier(2)

    async def meet(self):
        """Meets."""
        await self.meeting.wait()
        return "met"

    def doze(self):
        """Hangs."""
        time.sleep(600)

    def quit(self):
        """Quits."""
        os._exit(9)


CLASSES = {"game": Game, "desk": Desk}


def variable_reader():
    return os.getenv
