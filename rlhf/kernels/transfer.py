"""Copies between the host and a device that do not make the host wait for a GPU's queue."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def to_device(
    values: Sequence[float | Sequence[float]] | np.ndarray | Tensor,
    device: torch.device,
    dtype: torch.dtype | None = None,
) -> Tensor:
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Download:
    """A tensor on its way to the host. Work that is queued later does not delay it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        if self._arrived:
            self._arrived.synchronize()
        return self._tensor
