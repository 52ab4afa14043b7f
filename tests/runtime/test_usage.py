import ctypes

import pytest

from rlhf.runtime import usage


class Heap(ctypes.Structure):
    """glibc's `mallinfo2`, of which only the count of free blocks is read."""

    _fields_ = (("size", ctypes.c_size_t), ("free_blocks", ctypes.c_size_t), ("others", ctypes.c_size_t * 8))


@pytest.mark.skipif(not hasattr(usage._glibc(), "mallinfo2"), reason="needs glibc 2.33 and no GPU")
def test_spare_blocks_stay_apart_until_the_run_ends():
    libc = usage._glibc()
    libc.mallinfo2.restype = Heap
    half = len(usage._SMALL_BLOCK_SIZES) * usage._SPARE_BLOCKS_PER_SIZE // 2
    with usage.spare_small_blocks():
        stocked = libc.mallinfo2().free_blocks
    usage.return_kept_memory()
    assert stocked > half and libc.mallinfo2().free_blocks < stocked


def test_without_glibc_nothing_is_asked_of_the_allocator(monkeypatch):
    monkeypatch.setattr(usage.platform, "libc_ver", lambda: ("", ""))
    monkeypatch.setattr(usage.ctypes, "CDLL", lambda _: pytest.fail("the C library was opened"))
    with usage.reused_memory(), usage.spare_small_blocks():
        usage.return_kept_memory()
