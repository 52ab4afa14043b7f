"""Mends Triton's interpreter, in which the tests run the kernels."""


def mend_interpreter():
    from triton.runtime import interpreter

    patch_tensors = interpreter._patch_lang_tensor

    def patch_and_mend(tensor_class, scope):
        """Triton 3.6 takes `int` of an array of one value, which NumPy 2.4 refuses."""
        patch_tensors(tensor_class, scope)
        scope.set_attr(tensor_class, "__index__", lambda tensor: int(tensor.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend
