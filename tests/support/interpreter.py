"""Mends Triton's interpreter for the tests, and takes out work that changes no result: most of its time."""

import dataclasses
import functools

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def adjust():
    type_comparisons()
    unwrap_tensors()
    patch_once_a_launch()
    # Without `debug`, the overflow checks are computed and then ignored.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    cache_numpy_dtypes()


def type_comparisons():
    """It gives a comparison its operands' type. From 3.9 on it then refuses such a mask."""
    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed_binary_op(self, *args):
        result = binary_op(self, *args)
        result.dtype = tl.int1 if result.data.dtype == bool else result.dtype
        return result

    interpreter.InterpreterBuilder.binary_op = typed_binary_op


def unwrap_tensors():
    """In it, `CONSTANT * tensor` is a tensor inside a constant, which 3.8 refuses as an argument."""
    to_tensor = TritonSemantic.to_tensor

    def unwrapping(self, x, *args, **kwargs):
        wrapped = isinstance(x, tl.constexpr) and isinstance(x.value, tl.tensor)
        return to_tensor(self, x.value if wrapped else x, *args, **kwargs)

    TritonSemantic.to_tensor = unwrapping


def patch_once_a_launch():
    """It patches all of `triton.language` again for each call of a device function."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_module(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_module, launch_afresh


def cache_numpy_dtypes():
    """It builds a table of all types for each lookup."""
    look_up = interpreter._get_np_dtype
    scalar = functools.cache(look_up)
    interpreter._get_np_dtype = lambda dtype: scalar(dtype) if type(dtype) is tl.dtype else look_up(dtype)
