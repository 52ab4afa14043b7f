"""What release 0.2.0 stored goes on to the weights that it would have reached itself.

tests/stored/ is frozen. Never write it again: a release that cannot open it has broken users' runs.
"""

import shutil

import pytest

from rlhf.cli.main import main
from tests.release.test_stored_last import assert_has_released_weights
from tests.support.launch import ROOT


@pytest.mark.parametrize("run", ["tools", "ppo", "sft"])
def test_a_run_resumes_to_the_released_weights(run, tmp_path, monkeypatch, caplog, no_report):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/format-2", tmp_path / "stored"))
    monkeypatch.setenv("STORED_API_KEY", "another-made-up-key-456")
    assert main(["resume", run]) == 0
    assert f"Going on from {run}/checkpoints/step-000002" in caplog.text
    assert_has_released_weights(run)
