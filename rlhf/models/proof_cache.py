"""Remembers the proofs that a large model has passed on a CPU, where each takes seconds.

A pass is an empty file, named by a hash of all that the proof depends on. A failure is never kept.
"""

import glob
import hashlib
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn

from rlhf.models.backbone import Backbone, count_weights
from rlhf.runtime.environment import process_is_ours

FEWEST_WEIGHTS = 30_000_000
"""A smaller model is proven in less time than is worth saving."""
SAMPLED_VALUES = 1024
KNOWN_CODE = ("torch.", "transformers.", "peft.", "bitsandbytes.", "rlhf.")
"""A version stands for the code of these. It does not for the code that a model brings."""
KERNEL_SETTINGS = ("ATEN_", "DNNL_", "MKL_", "NUMBA_", "OMP_", "ONEDNN_", "OPENBLAS_", "PYTORCH_", "TORCH_")
"""The starts of environment variables that can change how a library computes."""


class ProofRecord:
    """Of one proof, on the model as it is now. `settings` are whatever else the proof reads."""

    def __init__(self, name: str, backbone: Backbone, *settings: object) -> None:
        self._file: Path | None = None
        if _may_be_remembered(backbone):
            with suppress(OSError, RuntimeError):  # No home folder, or weights of a kind that cannot be read.
                self._file = _folder() / _key(name, backbone, settings)
        self.has_passed = self._file is not None and os.path.isfile(self._file)

    def note_pass(self) -> None:
        if self._file and not self.has_passed:
            with suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.touch()


def _may_be_remembered(backbone: Backbone) -> bool:
    """A script may have patched a library. Under sharding, a proof may hold collectives that no rank can leave out."""
    if not process_is_ours() or backbone.device.type != "cpu" or backbone.awaits_sharding:
        return False
    is_known = all(type(module).__module__.startswith(KNOWN_CODE) for module in backbone.modules())
    return is_known and count_weights(backbone) >= FEWEST_WEIGHTS


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rlhf/proofs"


def _key(name: str, backbone: Backbone, settings: tuple[object, ...]) -> str:
    variables = sorted(pair for pair in os.environ.items() if pair[0].startswith(KERNEL_SETTINGS))
    switches = (torch.get_num_threads(), torch.get_float32_matmul_precision(), torch.backends.mkldnn.enabled)
    facts = [name, _described(settings), _installation(), _processor(), variables, switches, *_model_facts(backbone)]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _model_facts(backbone: Backbone) -> Iterator[object]:
    yield backbone.model.config.to_json_string(use_diff=False)
    for name, module in backbone.named_modules():
        yield name, _described([type(module), type(module).forward, *vars(module).items()])
    for name, tensor in chain(backbone.named_parameters(), backbone.named_buffers()):
        yield name, tensor.dtype, tensor.shape, tensor.requires_grad, _sample_digest(tensor)


def _sample_digest(tensor: Tensor) -> str:
    values = tensor.detach().flatten()
    stride = len(values) // SAMPLED_VALUES | 1  # Odd, so that it meets many columns.
    return hashlib.sha256(values[::stride].double().numpy().tobytes()).hexdigest()


def _described(value: object) -> object:
    """In terms that are the same in every process: code by its name, and other objects by their type."""
    if value is None or isinstance(value, str | int | float | torch.dtype | torch.device):
        return value
    if isinstance(value, tuple | list):
        return list(map(_described, value))
    if isinstance(value, partial):
        return _described(value.func)
    named = value if hasattr(value, "__qualname__") and not isinstance(value, nn.Module) else type(value)
    return getattr(named, "__module__", None), getattr(named, "__qualname__", None)


@cache
def _installation() -> str:
    """Python, the version of every library, and our own source."""
    libraries = [name for folder in sys.path for name in sorted(glob.glob("*.dist-info", root_dir=folder or None))]
    digest = hashlib.sha256(repr([sys.version, torch.__version__, libraries]).encode())
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


@cache
def _processor() -> list[str]:
    facts = [platform.machine(), torch.backends.cpu.get_cpu_capability()]
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return [*facts, platform.node()]
    return [*facts, *sorted({line for line in lines if line.startswith(("model", "flags", "Features", "CPU "))})]
