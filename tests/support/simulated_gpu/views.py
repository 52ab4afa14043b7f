"""Tensors over memory that they do not own. Making one copies nothing, counts nothing and never waits."""

import torch


def storage_at(address, size, device):
    return torch._C._construct_storage_from_data_pointer(address, torch.device(device), size)


def on_host(tensor):
    """A device's tensor as the CPU's. It is valid only while the original lives."""
    storage = tensor.untyped_storage()
    host_storage = storage_at(storage.data_ptr(), storage.nbytes(), "cpu")
    view = torch.empty(0, dtype=tensor.dtype)
    return view.set_(host_storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def like(model, values, dtype=None):
    """The host's `values` as a new tensor on the device of `model`, and by default in its dtype."""
    result = torch.empty(values.shape, dtype=dtype or model.dtype, device=model.device)
    on_host(result).copy_(values)
    return result
