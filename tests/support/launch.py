"""Real processes over gloo. Most are forked from one that has imported everything, which takes longer than a run."""

import json
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import NamedTemporaryFile
from unittest.mock import patch

ROOT = Path(__file__).parents[2]
# torchrun, and Accelerate through it, then fork their workers too. These take a script's path, not a module.
FORKED_WORKERS = {"PET_START_METHOD": "fork", "PET_RUN_PATH": "1"}
RUN_COMMANDS = __file__
"""A script that takes a JSON list of `rlhf` commands, and runs one after another."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def users_environment():
    """With nothing in it that says to use the CPU."""
    return {name: value for name, value in os.environ.items() if name != "ACCELERATE_USE_CPU"}


def start(*arguments):
    """Starts a Python module in a fresh interpreter, as a user would. Prefer `Fork` where that proves as much."""
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=ROOT, env=users_environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


class Fork:
    """Like `start`, without the wait for imports. It has the parts of `Popen` that the tests use."""

    def __init__(self, *arguments, variables=(), cwd=ROOT):
        self._log = NamedTemporaryFile("r")  # noqa: SIM115 (It lives as long as this object.)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.support.preload"])
        environment = users_environment() | FORKED_WORKERS | dict(variables)
        task = ([*map(str, arguments)], environment, cwd, self._log.name)
        self._process = context.Process(target=_run_module, args=task)
        with chdir(ROOT):
            self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def communicate(self, timeout):
        self._process.join(timeout)
        if self.returncode is None:
            raise TimeoutError(self._log.read())
        return self._log.read(), None

    def terminate(self):
        self._process.terminate()


def _run_module(arguments, environment, cwd, log):
    sys.path.insert(0, str(ROOT))
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


def finish(process, code=0):
    """Returns what it printed."""
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        process.terminate()
    assert code is None or process.returncode == code, output
    return output


def launch_commands(commands, *options, processes, port=None, **where):
    """Each command is the argument list of one `rlhf` call. The options are torchrun's."""
    address = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    options = ["--nproc-per-node", processes, *address, *options]
    return Fork("torch.distributed.run", *options, RUN_COMMANDS, json.dumps(commands), **where)


def launch_ranks(commands_by_rank, module="tests.support.launch", **variables):
    """With no launcher, as srun starts them. Each ends with the exit code of its first command that fails."""
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(len(commands_by_rank))}
    return [
        Fork(module, json.dumps(commands), variables=variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank, commands in enumerate(commands_by_rank)
    ]


def run_commands(processes, commands):
    """Every command must succeed. Returns what they printed."""
    return finish(launch_commands(commands, processes=processes))


def overrides(settings):
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]


if __name__ == "__main__":
    from rlhf.cli.main import main
    from rlhf.runtime.distributed import failures

    failures.GRACE_SECONDS = float(os.environ.get("GRACE_SECONDS", 60))  # CI's ranks can be far apart.
    with patch("rlhf.tracking.tracker.write_report"):
        for command in json.loads(sys.argv[1]):
            if code := main(command):
                sys.exit(code)
