"""Tells a float32 run what it would gain from bf16, on a processor that has instructions for it."""

import logging
import math
from timeit import timeit

import torch
from torch import nn
from torch.nn import functional

from rlhf.kernels.products import product
from rlhf.models.backbone import count_weights
from rlhf.runtime.runtime import Runtime

logger = logging.getLogger(__name__)

INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")
"""The last is Arm's."""
FEWEST_WEIGHTS = 50_000_000
"""A smaller model's step is mostly not matrix products."""
PRODUCTS_SHARE = 0.65
"""What bf16 speeds up of a float32 step. On SmolLM2-135M, products that gain 1.9 times make a step gain 1.5."""
LEAST_GAIN = 1.2


def suggest_bf16(model: nn.Module, runtime: Runtime) -> None:
    is_float32_on_cpu = (runtime.device.type, runtime.dtype) == ("cpu", torch.float32)
    if not (is_float32_on_cpu and runtime.processes.is_main and count_weights(model) >= FEWEST_WEIGHTS):
        return
    if not any(map(torch.cpu.get_capabilities().get, INSTRUCTIONS)):
        return
    gain = 1 / (1 - PRODUCTS_SHARE + PRODUCTS_SHARE / product_gain())
    if gain >= LEAST_GAIN:
        logger.info(
            "With train.precision=bf16, a step on this processor would be about %.1f times as fast, and less exact.",
            math.floor(gain * 10) / 10,
        )


def product_gain() -> float:
    """How many times as fast matrices are multiplied in bf16. It takes some hundredths of a second."""
    rows, weight = torch.ones(256, 512), torch.ones(1024, 512)
    narrow = rows.bfloat16(), weight.bfloat16()
    in_float32 = in_bf16 = math.inf
    for _ in range(10):  # The least of each, so that neither a first call nor a busy moment counts.
        in_float32 = min(in_float32, timeit(lambda: product(rows, weight.T), number=1))
        in_bf16 = min(in_bf16, timeit(lambda: functional.linear(*narrow), number=1))
    return in_float32 / in_bf16
