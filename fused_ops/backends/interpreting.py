"""Runs kernels on CPU tensors in Triton's interpreter, and leaves Triton able to compile afterwards."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from fused_ops.backends.base import LANGUAGE_LOCK
from fused_ops.kernels import rounding


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function)


def _restore(snapshots: Sequence[tuple[Any, dict[str, Any]]]) -> None:
    rounding.INTERPRETING = tl.constexpr(False)
    for owner, snapshot in snapshots:
        for name in vars(owner).keys() - snapshot.keys():
            delattr(owner, name)
        for name, value in snapshot.items():
            if vars(owner).get(name) is not value:
                setattr(owner, name, value)


def _allow_helper_calls() -> None:
    """Makes jit functions callable. Triton patches the language on each such call, slowly; once is enough."""
    core_is_patched = False

    def call(helper: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal core_is_patched
        # Triton's own helpers, such as tl.sum, see the language as tl.core, which the launch did not patch.
        if not core_is_patched and helper.fn.__module__.startswith("triton."):
            core_is_patched = True
            return _interpreted(helper.fn)(*args, **kwargs)
        return _interpreted(helper.fn).rewrite()(*args, **kwargs)

    JITFunction.__call__ = call


def _allow_runtime_loop_bounds() -> None:
    """Up to 3.6, Triton takes int() of a one-element array, which numpy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor: Any, *args: Any) -> None:
        patch_tensor(tensor, *args)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch


def _allow_scalar_masks() -> None:
    """Triton gives a comparison its operands' type, and so broadcasts it to integers, which 3.9 refuses as a mask."""
    create_splat = interpreter.interpreter_builder.create_splat

    def splat(*args: Any) -> Any:
        for arg in args:
            if isinstance(arg, interpreter.TensorHandle) and arg.data.dtype == bool:
                arg.dtype = tl.int1
        return create_splat(*args)

    interpreter.interpreter_builder.create_splat = splat


def _allow_sums_of_pairs() -> None:
    """Triton-Ascend 3.6 takes the second of any two tensors in a reduction for an index, and replaces its values."""
    for kind in interpreter.ReduceOps.__subclasses__():
        kind.generic_reduce = interpreter.ReduceOps.generic_reduce


def _patch_and_run(kernel: Any, grid: tuple[int, ...], pointers: Sequence[Any], arguments: Mapping[str, Any]) -> None:
    _allow_helper_calls()
    _allow_runtime_loop_bounds()
    _allow_scalar_masks()
    _allow_sums_of_pairs()
    builder = interpreter.interpreter_builder
    # Its overflow checks take a third of the time, and report only in debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    rounding.INTERPRETING = tl.constexpr(True)
    with np.errstate(all="ignore"):
        _interpreted(kernel.fn)[grid](*pointers, **arguments)


def run(kernel: Any, grid: tuple[int, ...], pointers: Sequence[Any], arguments: Mapping[str, Any]) -> None:
    builder = interpreter.interpreter_builder
    patched = [tl, tl.core, tl.math, tl.tensor, tl.dtype, JITFunction, interpreter, builder]
    patched += interpreter.ReduceOps.__subclasses__()
    if hasattr(tl.core, "tensor_descriptor_base"):
        patched.append(tl.core.tensor_descriptor_base)
    with LANGUAGE_LOCK:
        snapshots = [(owner, dict(vars(owner))) for owner in patched]
        try:
            try:
                _patch_and_run(kernel, grid, pointers, arguments)
            finally:
                _restore(snapshots)
        except BaseException:
            _restore(snapshots)  # Ctrl-C may have cut the first attempt short
            raise
