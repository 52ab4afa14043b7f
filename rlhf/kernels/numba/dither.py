"""The sweep that adds dither to a weight on a CPU, or takes it off. `runtime.precision` says why."""

import math

import numpy as np
from torch import Tensor

from rlhf.kernels.numba.threads import parallel, team

LEAST, MOST = np.array([1e-30, 1e30], np.float32).view(np.int32).tolist()


def add_noise(values: Tensor, noise: Tensor, sign: int) -> None:
    """To the bits of the ordinary numbers among flat float32 values. The noise repeats."""
    _add(team(), math.ceil(len(values) / len(noise)), (values.numpy().view(np.int32), noise.numpy(), np.int32(sign)))


@parallel
def _add(period, _thread, bits, noise, sign):
    own_bits = bits[period * len(noise) : (period + 1) * len(noise)]
    for at in range(len(own_bits)):
        size = own_bits[at] & 0x7FFFFFFF  # Positive floats have the same order as their bits.
        own_bits[at] += sign * noise[at] if LEAST < size < MOST else 0
