"""Settings that torch reads from the environment when it first needs them, so this does not import it."""

import os
from pathlib import Path

_TORCH_SWITCH = "THP_MEM_ALLOC_ENABLE"
_KERNEL_SWITCH = Path("/sys/kernel/mm/transparent_hugepage/enabled")
# oneDNN and torch's wrapper each keep the code for 1,024 shapes, at a megabyte apiece. Nearly every pass has new ones.
_SHAPE_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_SHAPES_KEPT = 64  # One layer's backward pass, with LoRA and recomputation, has over 32.


def system_has_huge_pages() -> bool:
    try:
        return "[never]" not in _KERNEL_SWITCH.read_text()
    except OSError:
        return False


def tune_environment() -> None:
    """What the user has set stays."""
    for name in _SHAPE_CACHES:
        os.environ.setdefault(name, str(_SHAPES_KEPT))
    if system_has_huge_pages():
        os.environ.setdefault(_TORCH_SWITCH, "1")
