import os

import pytest

from rlhf.runtime import pages


@pytest.mark.parametrize(
    ("kernel", "own", "expected"),
    [("always [madvise] never", None, "1"), ("always madvise [never]", None, None), ("[always] never", "0", "0")],
)
def test_the_request_gives_way_to_the_kernel_and_to_the_user(tmp_path, monkeypatch, kernel, own, expected):
    (tmp_path / "enabled").write_text(kernel)
    monkeypatch.setattr(pages, "_KERNEL_SWITCH", tmp_path / "enabled")
    monkeypatch.setattr(os, "environ", {"THP_MEM_ALLOC_ENABLE": own} if own else {})
    pages.ask_for_huge_pages()
    assert os.environ.get("THP_MEM_ALLOC_ENABLE") == expected
