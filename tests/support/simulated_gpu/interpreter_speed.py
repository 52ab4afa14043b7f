"""Triton's interpreter spends most of its time on describing the same few types anew. Here it remembers them."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter


def install():
    builder = interpreter.interpreter_builder
    # These are assertions, which it computes and then ignores unless TRITON_DEBUG is set.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _remember_numpy_types()
    _remember_block_types()
    _remember_tensor_shapes()


def _remember_numpy_types():
    look_up, known = interpreter._get_np_dtype, {}

    def remembered(dtype):
        name = dtype.scalar.name
        if name not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = remembered


def _remember_block_types():
    build, known = tl.block_type.__init__, {}

    def remembered(self, element_ty, shape):
        key = (element_ty.name, *(getattr(size, "value", size) for size in shape))
        if key not in known:
            build(self, element_ty, shape)
            known[key] = dict(vars(self))
        vars(self).update(known[key])

    tl.block_type.__init__ = remembered


def _remember_tensor_shapes():
    build, known = tl.tensor.__init__, {}

    def remembered(self, handle, type):
        if type.name not in known:
            build(self, None, type)
            known[type.name] = dict(vars(self))
        vars(self).update(known[type.name], handle=handle)

    tl.tensor.__init__ = remembered
