"""What flash-linear-attention's kernels need of Triton's interpreter, and ours do not."""

from contextlib import contextmanager
from dataclasses import replace

from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner


def install():
    tune = Autotuner.run

    def run_first_config(autotuner, *args, **kwargs):
        autotuner.configs = autotuner.configs[:1]  # There is nothing to time.
        return tune(autotuner, *args, **kwargs)

    Autotuner.run = run_first_config
    # Three products in bf16 stand for one in float32, which is what the interpreter computes.
    builder = interpreter.interpreter_builder
    precisions = (*builder.options.allowed_dot_input_precisions, "bf16x3")
    builder.options = replace(builder.options, allowed_dot_input_precisions=precisions)


class _Counter(int):
    def to(self, dtype):
        return interpreter._implicit_cvt(int(self)).to(dtype)


@contextmanager
def with_typed_counters(kernel):
    """In a compiled kernel a loop's counter is a tensor, which can be cast. The interpreter's is Python's `int`."""
    if not kernel.fn.__module__.startswith("fla."):
        yield
        return
    kernel.fn.__globals__["range"] = lambda *bounds: map(_Counter, range(*bounds))
    try:
        yield
    finally:
        del kernel.fn.__globals__["range"]
