"""Huge pages for large CPU tensors. torch reads the request at its first allocation, so this does not import it."""

import os
from pathlib import Path

_TORCH_SWITCH = "THP_MEM_ALLOC_ENABLE"
_KERNEL_SWITCH = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def system_has_huge_pages() -> bool:
    try:
        return "[never]" not in _KERNEL_SWITCH.read_text()
    except OSError:
        return False


def ask_for_huge_pages() -> None:
    if system_has_huge_pages():
        os.environ.setdefault(_TORCH_SWITCH, "1")
