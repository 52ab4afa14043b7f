"""The choice of device and precision, on pretended machines."""

from types import SimpleNamespace

import pytest
import torch

from rlhf.config.schema.train import ComputeConfig
from rlhf.errors import UserError
from rlhf.runtime.device import choose_device
from rlhf.runtime.precision import DTYPES, choose_dtype
from rlhf.runtime.runtime import Runtime

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Installs a driver's tool that runs the given shell line, on a machine where nothing asks for the CPU."""
    Runtime(ComputeConfig())  # Accelerate settles on the CPU while the environment still tells it to.
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.delenv("ACCELERATE_USE_CPU")

    def install(line):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


@pytest.mark.parametrize(("device", "way_out"), [("cuda", "train.device=cpu"), ("mps", "train.device=auto")])
def test_a_missing_device_is_refused(device, way_out, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match=f"train.device={device}, but .*{way_out}"):
        Runtime(ComputeConfig(device=device))


@pytest.mark.parametrize(("has_cuda", "advice"), [(False, "install a CUDA build"), (True, "shows a driver")])
def test_a_gpu_that_torch_cannot_use_is_pointed_out(has_cuda, advice, nvidia_smi, monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: has_cuda)
    nvidia_smi("echo 'GPU 0: Tesla T4'")
    Runtime(ComputeConfig())
    (message,) = caplog.messages
    assert "has an NVIDIA GPU" in message and advice in message


def test_nothing_is_said_without_a_gpu_or_if_the_cpu_was_asked_for(nvidia_smi, monkeypatch, caplog):
    Runtime(ComputeConfig())
    nvidia_smi("echo 'No devices were found'; exit 6")
    Runtime(ComputeConfig())
    nvidia_smi("echo 'GPU 0: Tesla T4'")
    Runtime(ComputeConfig(device="cpu"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Runtime(ComputeConfig())
    assert caplog.messages == []


def test_one_process_may_change_its_device_and_launched_ones_may_not():
    alone = SimpleNamespace(device=CUDA, is_launched=False)
    assert [choose_device(setting, alone) for setting in ("cpu", "auto", "cuda")] == [CPU, CUDA, CUDA]
    launched = SimpleNamespace(device=torch.device("cuda", 3), is_launched=True)
    assert choose_device("cuda", launched).index == 3
    with pytest.raises(UserError, match="already joined on cuda"):
        choose_device("cpu", launched)
    with pytest.raises(UserError, match="one process only"):
        choose_device("mps", launched)


@pytest.mark.parametrize(
    ("machine", "launched_with", "new", "resumed"),
    [
        ("A100", "no", "bf16", "bf16"),
        ("A100", "fp16", "fp16", "bf16"),
        ("T4", "no", "fp16", "fp32"),
        ("cpu", "no", "fp32", "fp32"),
        ("cpu", "bf16", "bf16", "bf16"),
        ("cpu", "fp16", "fp32", "fp32"),
        ("mps", "no", "fp32", "fp32"),
    ],
)
def test_what_auto_comes_to(machine, launched_with, new, resumed, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: machine == "A100")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launched_with)
    device = torch.device(machine) if machine in ("cpu", "mps") else CUDA
    assert choose_dtype("auto", device) == DTYPES[new]
    assert choose_dtype("auto", device, auto_takes_fp16=False) == DTYPES[resumed]


@pytest.mark.parametrize("setting", ["bf16", "auto"])
def test_bf16_is_refused_on_a_card_without_it_whoever_asks(setting, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    with pytest.raises(UserError, match=r"has no bf16.*train\.precision=fp16"):
        choose_dtype(setting, CUDA)
    assert choose_dtype("fp16", CUDA) == torch.float16


@pytest.mark.parametrize("before", ["none", "ieee", "tf32"])
def test_tf32_is_for_a_float32_run_on_cuda_and_ends_with_it(before):
    matmul, runtime = torch.backends.cuda.matmul, Runtime(ComputeConfig())
    original, matmul.fp32_precision = matmul.fp32_precision, before
    try:
        with runtime.tf32():
            assert matmul.fp32_precision == before
        runtime.device = CUDA
        with pytest.raises(KeyboardInterrupt), runtime.tf32():
            assert matmul.fp32_precision == "tf32"
            raise KeyboardInterrupt
        assert matmul.fp32_precision == before
    finally:
        matmul.fp32_precision = original
    assert torch.get_float32_matmul_precision() == "highest"


def test_only_cuda_compiles_unless_told():
    runtime = Runtime(ComputeConfig())
    assert [runtime.compiles(setting) for setting in (None, True, False)] == [False, True, False]
    runtime.device = CUDA
    assert [runtime.compiles(setting) for setting in (None, True, False)] == [True, True, False]
