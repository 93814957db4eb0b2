"""Step 1: Triton's own front end turns a kernel into TTIR, its hardware-independent form."""

import dataclasses
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
from triton._C.libtriton import ir, passes
from triton.compiler import ASTSource
from triton.compiler.code_generator import ast_to_ttir

from fused_ops.backends.base import LANGUAGE_LOCK
from fused_ops.backends.cpu import math, rounding
from fused_ops.backends.cpu.parse import UnsupportedKernel
from fused_ops.checks import dtype_name

_POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int8: "*i8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
_REPLACED_MODULES = {"fused_ops.kernels.math": math, "fused_ops.kernels.rounding": rounding}
# All that the front end asks of a compiler's options.
_OPTIONS = types.SimpleNamespace(debug=False, sanitize_overflow=False, arch="cpu", supported_fp8_dtypes=())


@dataclasses.dataclass(frozen=True)
class Variant:
    """Identifies a kernel with all that is compiled into it."""

    kernel: Any
    signature: tuple[tuple[str, str], ...]  # each parameter's name and Triton type
    constants: tuple[tuple[str, Any], ...]

    @property
    def run_time_parameters(self) -> list[tuple[str, str]]:
        return [(name, kind) for name, kind in self.signature if kind != "constexpr"]

    def identity(self) -> str:
        """The identity differs whenever the TTIR might, and costs no tracing."""
        with LANGUAGE_LOCK:
            source = self.kernel.cache_key  # of the kernel and its helpers. It also fills in `used_global_vals`
            used = sorted(f"{name}={value!r}" for (name, _), (value, _) in self.kernel.used_global_vals.items())
        return repr((getattr(triton, "__version__", "ascend"), source, used, self.signature, self.constants))


def _type_of(parameter: Any, value: Any) -> str:
    """Returns Triton's type. None is compiled in, and so is an integer 1 unless the kernel says otherwise."""
    if parameter.is_constexpr or value is None:
        return "constexpr"
    if isinstance(value, torch.dtype):
        if value not in _POINTER_TYPES:
            raise UnsupportedKernel(f"a pointer to {dtype_name(value)}")
        return _POINTER_TYPES[value]
    if isinstance(value, float):
        return "fp32"
    if value == 1 and not parameter.do_not_specialize:
        return "constexpr"
    return "i32" if -(2**31) <= value < 2**31 else "i64"


def variant_of(kernel: Any, pointer_dtypes: Sequence[torch.dtype | None], arguments: Mapping[str, Any]) -> Variant:
    """The pointers are the kernel's first parameters, and `arguments` the rest."""
    given = dict(zip(kernel.arg_names, pointer_dtypes, strict=False)) | dict(arguments)
    signature = tuple((parameter.name, _type_of(parameter, given[parameter.name])) for parameter in kernel.params)
    return Variant(kernel, signature, tuple((name, given[name]) for name, kind in signature if kind == "constexpr"))


def trace(variant: Variant) -> str:
    with LANGUAGE_LOCK:
        context = ir.context()
        ir.load_dialects(context)
        source = ASTSource(variant.kernel, dict(variant.signature), dict(variant.constants))
        module = ast_to_ttir(variant.kernel, source, context, _OPTIONS, {}, _REPLACED_MODULES)
        manager = ir.pass_manager(context)
        passes.common.add_inliner(manager)
        passes.common.add_canonicalizer(manager)
        passes.common.add_cse(manager)
        passes.common.add_licm(manager)
        passes.common.add_symbol_dce(manager)
        try:
            manager.run(module, "cpu")
        except TypeError:  # before Triton 3.6, a run had no name
            manager.run(module)
        return str(module)
