"""Weights that stay in files and are mapped into memory, so that a process can work on a model that it cannot hold.

The system reads such pages when they are used, shares them between processes, and drops them when it needs the room.
Only matrices are treated so: a model's vectors are a few thousandths of it.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeGuard, TypeVar

import torch
from accelerate.utils import patch_environment
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlhf.errors import TrainingError
from rlhf.runtime.precision import rounded

T = TypeVar("T")
Model = TypeVar("Model", bound=nn.Module)

ASKED_DTYPE = "rlhf_asked_dtype"
COPYING = (Tensor.to, Tensor.contiguous, Tensor.clone, torch.stack, torch.cat)
"""What transformers makes new weights with, as it loads and saves: a cast, or experts joined and split."""


def is_mapped(tensor: Tensor) -> bool:
    """Memory that torch has allocated itself can grow, and a file's cannot."""
    return not tensor.untyped_storage().resizable()


def _is_matrix(tensor: object) -> TypeGuard[Tensor]:
    if not isinstance(tensor, Tensor):
        return False
    return tensor.is_cpu and tensor.is_floating_point() and tensor.dim() > 1 and tensor.numel() > 0


def to_scratch(tensor: Tensor, folder: Path | None) -> Tensor:
    """A copy in a file that has no name, and so goes with the tensor or the process. None is the folder of TMPDIR."""
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".rlhf-") as file:
            # Written, since filling a mapping on a full disk would kill the process.
            file.write(tensor.detach().contiguous().view(torch.uint8).numpy().data)
            file.flush()
            mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
    except OSError as error:
        way_out = "Make room there." if folder else "Set TMPDIR to a folder on a disk with room for the model."
        where = folder or tempfile.gettempdir()
        raise TrainingError(
            f"Could not keep weights in {where} while they are worked on: {error}. {way_out}"
        ) from error
    return mapped.view(tensor.shape)


def cast_on_disk(
    model: nn.Module, dtype: torch.dtype, folder: Path | None, *, to_change: bool, is_dithered: bool = True
) -> None:
    """A change to a checkpoint's own pages would be kept in memory, so `to_change` moves every matrix."""
    for weight in model.parameters():
        if _is_matrix(weight) and (to_change or weight.dtype != dtype):
            cast = rounded(weight.data, dtype) if is_dithered else weight.data.to(dtype)
            weight.data = to_scratch(cast, folder)


class _CopiesOnDisk(TorchFunctionMode):
    def __init__(self, folder: Path | None, casts: bool) -> None:
        super().__init__()
        self.folder, self.casts = folder, casts
        self.skipped_casts: dict[int, torch.dtype] = {}
        """By the tensor's address."""
        self.failure: TrainingError | None = None

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        source, dtype = next(iter(args), None), kwargs.get("dtype")
        may_skip = func is Tensor.to and not self.casts
        if may_skip and _is_matrix(source) and is_mapped(source) and isinstance(dtype, torch.dtype):
            self.skipped_casts[source.data_ptr()] = dtype
            return source
        result = func(*args, **kwargs)
        is_copy = func in COPYING and result is not source
        if is_copy and _is_matrix(result) and not result.requires_grad:
            try:
                return to_scratch(result, self.folder)
            except TrainingError as error:
                self.failure = error
                raise
        return result


@contextmanager
def copies_on_disk(folder: Path | None, *, casts: bool = True) -> Iterator[_CopiesOnDisk]:
    """Goes around `from_pretrained` or `save_pretrained`. A matrix that they copy goes to scratch at once."""
    # transformers would load in other threads, which this does not reach.
    with patch_environment(hf_deactivate_async_load="1"), _CopiesOnDisk(folder, casts) as mode:
        try:
            yield mode
        finally:
            if mode.failure:  # transformers reports it as a conversion that does not fit the model.
                raise mode.failure


def load_mapped(load: Callable[[], tuple[Model, T]], dtype: torch.dtype) -> tuple[Model, T]:
    """`load` asks `from_pretrained` for `dtype`. The matrices stay in the checkpoint's files instead, in their own."""
    with copies_on_disk(None, casts=False) as mode:
        model, report = load()
    for buffer in model.buffers():  # Sharding casts only weights.
        buffer.data = buffer.to(mode.skipped_casts.get(buffer.data_ptr(), buffer.dtype))
    vars(model)[ASKED_DTYPE] = dtype
    return model, report


@contextmanager
def posing_as_loaded(model: nn.Module) -> Iterator[None]:
    """Mapped matrices have the dtype that was asked for, and no values. For code that reads only dtypes and shapes."""
    dtype = vars(model).get(ASKED_DTYPE)
    originals = {weight: weight.data for weight in model.parameters() if dtype and is_mapped(weight)}
    for weight in originals:
        weight.data = torch.zeros((), dtype=dtype).expand(weight.shape)
    try:
        yield
    finally:
        for weight, original in originals.items():
            weight.data = original
