"""When one rank fails, all end with its error. No launcher helps here, as none does under srun."""

import json
import os
import signal
import socket
import sys
import time

import pytest

import rlhf
from rlhf.algo.estimators import rloo
from rlhf.cli.main import main
from rlhf.runs.folder import RunFolder
from rlhf.runtime.distributed import failures
from tests.support.launch import finish, launch_ranks, overrides
from tests.support.small_runs import PROMPTS, settings

HERE = "tests.training.distributed.test_failures"
calls = []


def raises_on_rank_1(batch, settings):
    calls.append(1)
    if os.environ.get("RANK") == "1" and len(calls) == 2:
        raise ZeroDivisionError("in the user's code")
    return rloo.estimate(batch, settings)


def dies_on_rank_1(batch, settings):
    """The others stand where nothing tells them of it, as in a collective of NCCL's."""
    if os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(3600)


@pytest.fixture
def keys(tiny_llama, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    own = {"data__train": str(tmp_path / "prompts.txt"), "reward__mine__path": "tests.support.small_runs:checksum"}
    return overrides(settings(tiny_llama, tmp_path / "run", checkpoint__every=1, algo="rloo", **own))


def test_an_exception_on_one_rank_ends_a_sweep_on_all_and_the_checkpoint_stands(keys, tmp_path, no_report):
    command = ["train", "-m", *keys, f"algo.estimator.path={HERE}:raises_on_rank_1", "seed=1,2"]
    for rank in launch_ranks([[command]] * 2, GRACE_SECONDS="0.5"):
        output = finish(rank, code=1)
        assert f"Rank 1 on {socket.gethostname()} failed" in output and "in the user's code" in output
    (run,) = (tmp_path / "run").iterdir()
    assert RunFolder(run).newest_whole_checkpoint().name == "step-000001"
    assert main(["resume", str(run)]) == 0

    fork = ["fork", str(run), str(tmp_path / "fork"), "train.steps=3"]
    for rank in launch_ranks([[fork], [[*fork, "train.stepz=1"]]], GRACE_SECONDS="0.5"):
        assert "train.stepz" in finish(rank, code=2)


@pytest.mark.slow
def test_a_death_ends_ranks_that_notice_nothing(keys):
    command = ["train", *keys, f"algo.estimator.path={HERE}:dies_on_rank_1", "rollout.processes=1"]
    ranks = launch_ranks([[command]] * 3)
    finish(ranks.pop(1), code=-signal.SIGKILL)
    for rank in ranks:
        assert f"Rank 1 on {socket.gethostname()} has died" in finish(rank, code=1)


@pytest.mark.slow
def test_a_mistake_before_the_ranks_have_met_reaches_them_all(keys):
    for rank in launch_ranks([[["train", *keys]], [["train", *keys, "train.stepz=1"]]], GRACE_SECONDS="0.5"):
        assert "train.stepz" in finish(rank, code=2)
    for rank in launch_ranks([keys, [*keys, "train.stepz=1"]], HERE):
        assert "train.stepz" in finish(rank, code=2)


if __name__ == "__main__":  # A user's script.
    failures.GRACE_SECONDS = 0.5
    rlhf.train(json.loads(sys.argv[1]))
