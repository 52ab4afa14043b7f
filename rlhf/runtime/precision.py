"""The floating-point type that a run computes in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rlhf.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_dtype(setting: str, device: torch.device, *, auto_takes_fp16: bool = True) -> torch.dtype:
    """`setting` is `train.precision`. Under `auto`, Accelerate's config has a say."""
    is_cuda = device.type == "cuda"
    lacks_bf16 = is_cuda and not torch.cuda.is_bf16_supported(including_emulation=False)
    if setting == "bf16" and lacks_bf16:
        raise UserError("train.precision: this GPU has no bf16. Use train.precision=fp16 or fp32.")
    if setting != "auto":
        return DTYPES[setting]

    launched_with = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if launched_with == "bf16" and lacks_bf16:
        raise UserError(
            "Accelerate's config asks for bf16, and this GPU has no bf16. "
            "Launch with `--mixed_precision no`, or set train.precision=fp16 or fp32."
        )
    if launched_with == "bf16":
        return torch.bfloat16
    if not is_cuda:
        return torch.float32
    if auto_takes_fp16 and (lacks_bf16 or launched_with == "fp16"):
        return torch.float16
    return torch.float32 if lacks_bf16 else torch.bfloat16


@contextmanager
def tf32_products() -> Iterator[None]:
    """Lets a CUDA GPU multiply float32 matrices on its tensor cores. The caller's setting comes back afterwards."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if before == "tf32":
        yield
        return
    # torch has an older switch and a newer one, and raises if they disagree. The older one sets both.
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = before
