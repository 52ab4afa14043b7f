"""`rlhf.train` runs in somebody else's program, and leaves it as it was."""

import logging
import os

import pytest
from accelerate.state import AcceleratorState

from rlhf.runtime import allocator, environment
from tests.support.small_runs import train, untimed

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def logger(monkeypatch):
    """As in a process in which the command line has not run."""
    monkeypatch.setattr(environment, "_is_tuned", False)
    for name in (*environment._SHAPE_CACHES, environment._TORCH_SWITCH):
        monkeypatch.delenv(name, raising=False)
    logger = logging.getLogger("rlhf")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "level", logging.NOTSET)
    return logger


def test_the_allocator_the_environment_and_the_logger_are_left_alone(logger, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: pytest.fail("it went for the allocator"))
    before = dict(os.environ)
    train(tiny_llama, tmp_path)
    assert dict(os.environ) == before
    assert (logger.handlers, logger.level) == ([], logging.NOTSET)


@pytest.mark.parametrize("has_own_logging", [True, False])
def test_each_note_shows_once(has_own_logging, logger, tiny_llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()] if has_own_logging else [])
    train(tiny_llama, tmp_path)
    assert capsys.readouterr().err.count("Device: cpu") == 1


def test_another_trainer_s_precision_does_not_leak_into_a_run(tiny_llama, tmp_path, monkeypatch):
    first = train(tiny_llama, tmp_path / "first")
    monkeypatch.setitem(AcceleratorState._shared_state, "_mixed_precision", "bf16")
    assert untimed(train(tiny_llama, tmp_path / "second").folder) == untimed(first.folder)
