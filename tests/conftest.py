import os

import pytest

# The tests hold exact float32 results on the CPU, whatever the machine has. `make gpu-check` covers a GPU.
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true", "HF_HUB_OFFLINE": "1"}
os.environ["TRITON_INTERPRET"] = "1"  # Triton's kernels then run on the CPU.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tiny models gain nothing from threads, and test processes share cores.


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.tiny import save_tiny

    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the report takes longer than a tiny run."""
    monkeypatch.setattr("rlhf.tracking.tracker.write_report", lambda *_: None)
