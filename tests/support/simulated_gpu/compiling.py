"""`torch.compile` on the simulated device."""

import os

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import TensorHandle

from tests.support.simulated_gpu.counts import counts

# The interpreter has none of CUDA's library of functions, which Inductor's kernels and TRL's call.
LIBDEVICE = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log1p": np.log1p,
    "pow": np.power,
    "rsqrt": lambda values: 1 / np.sqrt(values),
    "sqrt": np.sqrt,
    "tanh": np.tanh,
}


def install(backend):
    """`backend` takes the place of the one that is asked for. With None, functions stay as they are."""
    compile_with = torch.compile

    def counted_backend(graph, inputs):
        counts["compilations"] += 1
        compiled = torch._dynamo.lookup_backend(backend)(graph, inputs)

        def counted_call(*arguments):
            counts["compiled_calls"] += 1
            return compiled(*arguments)

        return counted_call

    def compile_here(function=None, *, options=None, mode=None, **settings):
        if backend == "inductor":
            return compile_with(function, options=options, mode=mode, **settings)
        return compile_with(function, **settings | {"backend": counted_backend, "disable": backend is None})

    torch.compile = compile_here
    for name, function in LIBDEVICE.items():
        setattr(libdevice, name, _interpreted(function))
    if backend == "inductor":
        _serve_inductor()


def _serve_inductor():
    """What its generated code asks of a CUDA build. It must not time kernels, or load them itself."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"
    os.environ["TORCHINDUCTOR_SHAPE_PADDING"] = "0"

    def empty_strided(size, stride, dtype):
        return torch.empty_strided(size, stride, dtype=dtype, device="cuda")

    torch._C._cuda_getCurrentRawStream = lambda device: 0
    torch._C._dynamo.guards._empty_strided_cuda = empty_strided

    from torch._inductor.runtime import triton_helpers

    triton_helpers.set_driver_to_gpu = lambda: None


def _interpreted(function):
    def call(first, *others):
        operands = [one.handle.data if isinstance(one, tl.tensor) else one for one in (first, *others)]
        values = function(*operands).astype(first.handle.data.dtype)
        return tl.tensor(TensorHandle(values, first.handle.dtype), first.type)

    return call
