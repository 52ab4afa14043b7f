"""Runs `rlhf` commands as `launch.py` does, and prints how many whole matrices each had in memory at the most.

It counts the matrices of one shape, that of a layer's MLP, whenever a model runs, is sharded, or is written or read.
"""

import functools
import gc
import json
import sys
from contextlib import ExitStack
from pkgutil import resolve_name
from unittest.mock import patch

import torch

from rlhf.cli.main import main
from rlhf.models.loading.mapped import is_mapped

INNER, HIDDEN = 46, 32
WATCHED = (
    "torch.distributed.fsdp.fully_shard",
    "torch.nn.functional.embedding",
    "transformers.modeling_utils.safe_save_file",
    "rlhf.runs.checkpoint.store.save_file",
)
counts = []


def count_whole_matrices():
    tensors = [thing for thing in gc.get_objects() if type(thing) in (torch.Tensor, torch.nn.Parameter)]
    matrices = [one for one in tensors if one.is_cpu and sorted(one.shape) == [HIDDEN, INNER] and not is_mapped(one)]
    # FSDP2 keeps a layer's gathered weights as tensors whose memory it has freed.
    return len({matrix.data_ptr() for matrix in matrices if matrix.untyped_storage().nbytes()})


def counting(function):
    @functools.wraps(function)
    def counted(*args, **kwargs):
        counts.append(count_whole_matrices())
        return function(*args, **kwargs)

    return counted


if __name__ == "__main__":
    with ExitStack() as stack:
        stack.enter_context(patch("rlhf.tracking.tracker.write_report"))
        for name in WATCHED:
            stack.enter_context(patch(name, counting(resolve_name(name))))
        for command in json.loads(sys.argv[1]):
            counts.clear()
            gc.freeze()  # Counting then walks only this command's objects.
            assert main(command) == 0
            print(f"whole matrices: {max(counts)}", flush=True)
