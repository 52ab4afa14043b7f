import os
import signal
import subprocess
import sys
from contextlib import closing

from rlhf.workers.process import FunctionWorker
from tests.support.launch import ROOT
from tests.workers.unruly import variable_reader

PARENT = """
import multiprocessing, os, signal
from rlhf.workers.process import children_tied_to
from rlhf.runtime.signals import StopRequest

def echo(pipe):
    pipe.send(pipe.recv())
    signal.pause()

if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    with children_tied_to(echo):
        multiprocessing.get_context("spawn").Process(target=echo, args=(theirs,)).start()
    theirs.close()
    with StopRequest() as stop:
        os.killpg(0, signal.SIGTERM)
        ours.send("still here")
        print(stop.reason, ours.recv(), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_child_outlasts_a_request_to_stop_but_not_its_parent(tmp_path):
    (tmp_path / "parent.py").write_text(PARENT)
    command, environment = [sys.executable, tmp_path / "parent.py"], os.environ | {"PYTHONPATH": str(ROOT)}
    # The child has the same output, which therefore ends only when it has gone too.
    done = subprocess.run(command, env=environment, capture_output=True, text=True, start_new_session=True, timeout=120)
    assert (done.stdout, done.returncode) == ("SIGTERM still here\n", -signal.SIGKILL), done.stderr


def test_a_worker_that_starts_late_has_the_variables_of_when_it_was_made(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "the-judges")
    with closing(FunctionWorker("reward", variable_reader, timeout=60)) as worker:
        monkeypatch.setenv("OPENAI_BASE_URL", "the-trainers")
        assert worker.ask("OPENAI_BASE_URL") == "the-judges"
