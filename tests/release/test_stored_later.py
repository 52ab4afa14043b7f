"""What later code stores still opens: batches in flight, DPO's reference, a fork, and a file of `rlhf generate`.

tests/stored/ is frozen. Never write it again: a release that cannot open it has broken users' runs.
"""

import shutil
from pathlib import Path

import pytest

from rlhf.cli.main import main
from rlhf.runs.records import read_records
from tests.release.test_stored import assert_has_released_steps, assert_holds
from tests.support.launch import ROOT
from tests.support.small_runs import untimed

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/format-1-later", tmp_path / "stored"))


@pytest.mark.parametrize("run", ["lag", "episodes", "dpo", "fork"])
def test_a_killed_run_ends_as_the_unbroken_one_did(run, caplog):
    assert main(["resume", run]) == 0
    assert f"Going on from {run}/checkpoints/step-000002" in caplog.text
    assert_has_released_steps(run)


def test_dpo_still_reads_its_stored_reference():
    stored = Path("dpo/reference.json")
    before = stored.stat().st_ino, stored.read_bytes()
    assert main(["resume", "dpo"]) == 0
    assert (stored.stat().st_ino, stored.read_bytes()) == before  # Computing it again would replace the file.


def test_a_stored_checkpoint_forks_as_it_did():
    assert main(["fork", "lag", "again", "algo=rloo", "algo.kl.coef=0.5", "data.train=more.csv"]) == 0
    assert_holds(untimed(Path("again")), untimed(Path("expected/fork")))


def test_generate_goes_on_with_its_file(caplog):
    output = Path("answers.jsonl")
    before = output.read_bytes()
    reward = ["reward.mine.path=reward.py:checksum", "reward.mine.in_process=true"]
    sampling = ["data.train=problems.csv", "rollout.max_new_tokens=4", "generate.samples=2"]
    assert main(["generate", "start", *reward, *sampling, f"generate.output={output}"]) == 0
    assert "has the first 3 prompts already" in caplog.text and output.read_bytes().startswith(before)
    assert_holds(read_records(output), read_records(Path("expected", output)))
