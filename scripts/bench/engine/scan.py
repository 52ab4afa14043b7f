"""One layer's scan in training, plain and with flash-linear-attention: forward, again, and backward.

It counts launches and bytes on meta tensors, which needs no GPU. Where there is one, it takes the time too.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.benchmark import Timer
from torch.utils.checkpoint import checkpoint
from triton.runtime.jit import KernelInterface

from rlhf.kernels.recurrence import Branch, Tree, fla_scan, recur_from_nothing
from rlhf.kernels.types import Scan
from scripts.bench.engine.counts import META, Tally

HEADS, DIM = 16, 128  # Qwen3.5-0.8B's.
TREES = {
    "one sequence of 8,192": [Branch(8192, None)],
    "a prompt of 512 and 8 completions of 960": [Branch(512, None), *[Branch(960, 0)] * 8],
}


class DeviceTally(Tally):
    def add(self, arguments: Any) -> None:
        if any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves(arguments)):
            super().add(arguments)


def plain(tree: Tree, *tensors: Tensor) -> Tensor:
    return recur_from_nothing(tree, Scan(*tensors))


def fast(tree: Tree, *tensors: Tensor) -> Tensor:
    """What `recur_from_nothing` does on a GPU."""
    return checkpoint(lambda *own: fla_scan(tree, Scan(*own), torch.bfloat16), *tensors, use_reentrant=False)


def both_passes(scan: Callable[..., Tensor], segments: list[Branch], device: torch.device) -> Callable[[], object]:
    """With the dtypes that a layer gives its scan."""
    tree = Tree(segments, device)
    query, key, value = (torch.randn(tree.tokens, HEADS, DIM, device=device) / DIM**0.5 for _ in range(3))
    log_decay, beta = (torch.rand(tree.tokens, HEADS, device=device) for _ in range(2))
    inputs = [tensor.requires_grad_() for tensor in (query, key, value.bfloat16(), -log_decay, beta.bfloat16())]
    upstream = value.bfloat16()
    return lambda: torch.autograd.grad(scan(tree, *inputs).bfloat16(), inputs, upstream)


def count(scan: Callable[..., Tensor], segments: list[Branch]) -> Tally:
    run, tally = both_passes(scan, segments, META), DeviceTally()

    def launch(*args: object, **kwargs: object) -> None:
        tally.add((args, kwargs))

    with (
        patch.object(KernelInterface, "__getitem__", lambda _kernel, _grid: launch),
        patch("torch.autocast", lambda *_, **__: nullcontext()),  # The meta device has none.
    ):
        run()  # The first layer works out the indexes for all.
        tally.launches = tally.bytes = 0
        with tally:
            run()
    return tally


def milliseconds(scan: Callable[..., Tensor], segments: list[Branch]) -> str:
    if not torch.cuda.is_available():
        return "no GPU"
    run = both_passes(scan, segments, torch.device("cuda"))
    return f"{Timer('run()', globals={'run': run}).timeit(10).median * 1e3:.1f}"


def main() -> None:
    print("| tokens | scan | launches | GB | ms |\n|---|---|---|---|---|")
    for name, segments in TREES.items():
        for scan in (plain, fast):
            tally, time = count(scan, segments), milliseconds(scan, segments)
            print(f"| {name} | {scan.__name__} | {tally.launches:,} | {tally.bytes / 1e9:.1f} | {time} |", flush=True)


if __name__ == "__main__":
    main()
