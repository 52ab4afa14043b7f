"""On the simulated GPU, which counts memory and runs out of it: the estimate, the savings, and trying again."""

import random
import string
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from rlhf.runs.checkpoint.store import read_tensors
from tests.gpu import peaks, whole_runs
from tests.gpu.simulating import on_gpu, run_command
from tests.support import oracle, supervised
from tests.support.launch import overrides
from tests.support.tiny import save_tiny

slow = pytest.mark.slow
DEEP = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 8, "initializer_range": 0.02}


@pytest.mark.parametrize("name", [name if name == "sft" else pytest.param(name, marks=slow) for name in peaks.CASES])
def test_the_estimate_is_within_15_percent_of_the_counted_peak(name):
    counted, estimated = peaks.measure(peaks.CASES[name])
    assert estimated["peak"] == pytest.approx(counted["peak"], rel=0.15)


def run_in(room, planned_for, arguments):
    """Runs `rlhf` with so many bytes free, though it plans for a card of `planned_for`. Also returns its peak."""
    from tests.support.simulated_gpu.native import state

    before = state.used
    state.capacity = before + int(room)
    capacity = {"cuda": planned_for, "cpu": 1e12}
    with (
        patch("rlhf.memory.plan.memory_capacity", lambda device: capacity[device.type]),
        patch("rlhf.memory.estimate.GPU_OVERHEAD", 0),
    ):
        return run_command(arguments), state.peak - before


def sft_command(root, name, rows, tokens, **settings):
    generator = random.Random(0)
    texts = ["".join(generator.choices(string.ascii_letters, k=tokens)) for _ in range(rows)]
    data = supervised.write_rows(root / "rows.jsonl", [{"prompt": "Go:", "completion": text} for text in texts])
    model = save_tiny(root / "model", **DEEP)
    keys = {"model.name": model, "data.train": data, "run.dir": str(root / name)}
    keys |= {"train.steps": 1, "train.batch_size": rows}
    keys |= {"data.holdout": None, "log.wandb.mode": "disabled", "model.compile": False, "train.precision": "fp32"}
    keys |= {"model.fast_path": False}  # Its output layer would spend most of the test in Triton's interpreter.
    return ["sft", *overrides(keys | {key.replace("__", "."): value for key, value in settings.items()})]


def stored(folder, step, stem="model-optimizer"):
    return dict(sorted(read_tensors(folder / f"checkpoints/step-{step:06}", stem)))


def first_moments(folder):
    return [tensor for name, tensor in stored(folder, 1).items() if name.endswith(":exp_avg")]


COMPILED = {"model__compile": True, "model__fast_path": True}


@pytest.mark.parametrize("settings", [{}, pytest.param(COMPILED, marks=slow)], ids=["plain", "compiled"])
def test_a_run_with_less_memory_than_it_planned_for_shrinks_and_gets_the_same_gradient(tmp_path, settings):
    _, roomy_peak = on_gpu(run_in, 1e9, 1e9, sft_command(tmp_path, "roomy", 2, 240, **settings))
    room = 0.45 * roomy_peak  # Too little for one of the two rows, without checkpointing.
    outcome, _ = on_gpu(run_in, room, 1e9, sft_command(tmp_path, "tight", 2, 240, **settings))
    assert outcome.exit_code == 0, outcome.messages
    smaller, checkpointing = outcome.warnings
    assert "with micro-batches of" in smaller and "with activation checkpointing" in checkpointing
    assert oracle.relative_error(first_moments(tmp_path / "tight"), first_moments(tmp_path / "roomy")) < 1e-5


def test_an_optimiser_in_cpu_memory_gives_the_same_bits_in_less_room_and_resumes(tmp_path):
    def command(name, steps):
        return sft_command(tmp_path, name, 1, 4, train__steps=steps)

    _, roomy_peak = on_gpu(run_in, 1e9, 1e9, command("roomy", 3))
    room = 0.7 * roomy_peak
    for steps in (2, 3):
        outcome, _ = on_gpu(run_in, room, room, command("tight", steps))
        assert (outcome.exit_code, outcome.warnings) == (0, [])
        assert any("optimiser's state in CPU memory" in message for message in outcome.messages)
    for stem in ("model-weights", "model-optimizer"):
        torch.testing.assert_close(*(stored(tmp_path / run, 3, stem) for run in ("tight", "roomy")), atol=0, rtol=0)


def run_with_all_savings(is_saving, arguments):
    from rlhf.memory.fitting import leanest

    with patch("rlhf.memory.plan.fitted", leanest) if is_saving else nullcontext():
        return run_command(arguments)


@slow
def test_no_saving_changes_a_bit_of_ppo(tmp_path):
    model = whole_runs.save_model(tmp_path / "model")
    for name, is_saving in (("plain", False), ("saving", True)):
        command = whole_runs.command("train", model, tmp_path / name, {"algo": "ppo", "train.micro_batch_tokens": 512})
        outcome = on_gpu(run_with_all_savings, is_saving, command)
        whole_runs.assert_took_the_fast_path(outcome)
    assert any("checkpointing, frozen models in CPU memory, the optimiser" in line for line in outcome.messages)
    for stem in ("model-weights", "critic-weights", "model-optimizer"):
        torch.testing.assert_close(*(stored(tmp_path / run, 2, stem) for run in ("saving", "plain")), atol=0, rtol=0)
