"""Triton's interpreter as a GPU: it takes only the device's tensors, can be captured in a graph, and knows bf16."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, TensorHandle

from tests.support.simulated_gpu import other_kernels
from tests.support.simulated_gpu.counts import counts
from tests.support.simulated_gpu.cuda_api import MULTIPROCESSORS
from tests.support.simulated_gpu.graphs import Recorder
from tests.support.simulated_gpu.native import library
from tests.support.triton_interpreter import mend_interpreter

_interpret = InterpretedFunction.run
_prepared_modules = set()
"""Those whose `tl` has been turned into the interpreter's, during this launch."""


def install(card):
    triton.runtime.driver.set_active(_driver(card))
    InterpretedFunction.run = _launch
    InterpretedFunction.__call__ = _call_within_kernel
    # It would copy every tensor to the host and back, and addresses that are kept in tensors would then be wrong.
    GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda *_: None
    _teach_bf16()
    mend_interpreter()
    other_kernels.install()


def _driver(card):
    """Only what is asked about the device. Nothing is loaded or launched through it."""
    major, minor = card.capability
    properties = {"max_shared_mem": card.shared_memory_kb * 1024, "multiprocessor_count": MULTIPROCESSORS}
    return SimpleNamespace(
        get_current_device=library.get_device,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, 32),
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )


def _launch(kernel, *args, **kwargs):
    counts["launches"] += 1
    device = torch.device("cuda", library.get_device())
    for argument in tree_leaves((args, kwargs)):
        if isinstance(argument, torch.Tensor) and argument.device != device:
            raise ValueError(f"Pointer argument cannot be accessed from Triton ({argument.device} tensor?)")
    _prepared_modules.clear()
    with _disable_current_modes(), np.errstate(all="ignore"), other_kernels.with_typed_counters(kernel):
        if Recorder.active:
            Recorder.active.add(partial(_launch, kernel), args, kwargs)
        _interpret(kernel, *args, **kwargs)


def _call_within_kernel(function, *args, **kwargs):
    """Triton prepares the function's module at every call, which is most of a launch's time. Once is enough."""
    if function.fn.__module__ not in _prepared_modules:
        _prepared_modules.add(function.fn.__module__)
        interpreter._patch_lang(function.fn)
    return function.rewrite()(*args, **kwargs)


def _teach_bf16():
    """The interpreter holds bf16 as integers. It cannot multiply those, and cuts off bits that a GPU rounds."""
    cast, dot, arithmetic = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot, InterpreterBuilder.binary_op

    def widened(values):
        if values.dtype.scalar != tl.bfloat16:
            return values
        return TensorHandle((values.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(builder, values, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(builder, widened(values), dtype)
        rounded = torch.tensor(widened(values).data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def widening_dot(builder, left, right, *others):
        return dot(builder, widened(left), widened(right), *others)

    def rounding_arithmetic(builder, left, right, operator):
        if left.dtype.scalar != tl.bfloat16:
            return arithmetic(builder, left, right, operator)
        result = arithmetic(builder, widened(left), widened(right), operator)
        return result if result.data.dtype == bool else rounding_cast(builder, result, tl.bfloat16)

    def negated(builder, values):
        result = builder.unary_op(widened(values), np.negative)
        return rounding_cast(builder, result, tl.bfloat16) if values.dtype.scalar == tl.bfloat16 else result

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = rounding_cast, widening_dot
    InterpreterBuilder.binary_op, InterpreterBuilder.create_fneg = rounding_arithmetic, negated
