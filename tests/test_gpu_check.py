import logging
import re

import pytest
import torch

from rlhf.models import fast_path, flash_attention
from rlhf.runs import checkpoint
from scripts.gpu_check import __main__ as gpu_check


def verdicts(output):
    return dict(re.findall(r"^\| (\S+) \| (ok|FAIL) \|", output, re.MULTILINE))


def test_every_check_passes_on_tiny_shapes(no_report, capsys):
    with torch.compiler.set_stance("force_eager"):  # Compiling for a CPU takes a minute.
        code = gpu_check.main(["--tiny"])
    output = capsys.readouterr().out
    assert (code, verdicts(output)) == (0, dict.fromkeys(gpu_check.CHECKS, "ok")), output
    assert "tokens/s" in output and "times as fast" in output


def test_all_failures_are_reported_in_one_go(monkeypatch, capsys):
    def falls_back(_):
        logging.getLogger("rlhf.sampling.selection").warning("Sampling without CUDA graphs")
        return "figures"

    monkeypatch.setattr(
        gpu_check, "CHECKS", {"crash": lambda _: 1 / 0, "slow": falls_back, "fine": lambda _: "figures"}
    )
    assert gpu_check.main(["--tiny"]) == 1
    output = capsys.readouterr().out
    assert verdicts(output) == {"crash": "FAIL", "slow": "FAIL", "fine": "ok"}
    assert "ZeroDivisionError" in output and "without CUDA graphs" in output and "Failed: crash slow" in output


def test_a_kernel_that_is_wrong_past_its_own_check_fails(monkeypatch, capsys):
    def ignores_the_window(layout, call):
        return flash_attention.cpu_flash_attention(layout, call._replace(window=None))

    monkeypatch.setattr(fast_path, "choose_attention_kernel", lambda *_: ignores_the_window)
    assert gpu_check.main(["--tiny", "gemma3"]) == 1
    assert "a gradient as exact as the plain path's" in capsys.readouterr().out


def test_a_resume_that_loses_the_optimiser_fails(no_report, monkeypatch, capsys):
    restore = checkpoint.restore

    def forgetful(source, learners, *others):
        restore(source, learners, *others)
        learners["model"].optimizer.state.clear()

    monkeypatch.setattr(checkpoint, "restore", forgetful)
    assert gpu_check.main(["--tiny", "resume"]) == 1
    assert "expected the same weights" in capsys.readouterr().out


def test_without_a_gpu_it_says_so_and_does_not_pass(capsys):
    assert gpu_check.main([]) == 2
    assert "no CUDA GPU" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        gpu_check.main(["--tiny", "qwne"])
