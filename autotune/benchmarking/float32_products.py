"""Matrix products for a CPU on which torch has no fast bfloat16 ones.

With AVX2, the product that gives a linear layer's input gradient is over a hundred times slower in bfloat16 than in
float32, and one step of a model would take over twenty minutes on two cores. Attention's backward has the same fault.
With AVX-512 that lacks the bfloat16 instructions, every product is five times slower.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from fused_ops_autotune.terminal import say
from torch import Tensor

from fused_ops.backends.cpu import toolchain

_ATTENTION_BACKWARD = "_scaled_dot_product_flash_attention_for_cpu_backward"


def are_needed(device: torch.device) -> bool:
    return device.type == "cpu" and toolchain.instruction_set() != "avx512-bf16"


def _widened_product(left: Tensor, right: Tensor) -> Tensor:
    """It uses `bmm`, since `mm` would come back here."""
    dtype = torch.promote_types(left.dtype, torch.float32)
    with torch.autocast("cpu", enabled=False):  # a product in place comes here with autocast still on
        return torch.bmm(left.to(dtype)[None], right.to(dtype)[None])[0]


def _stored(result: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    if out is None:
        out = torch.empty(result.shape, dtype=dtype)
    return out.resize_(result.shape).copy_(result)


def _mm(left: Tensor, right: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _stored(_widened_product(left, right), left.dtype, out)


def _addmm(
    bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1, out: Tensor | None = None
) -> Tensor:
    result = _widened_product(left, right).mul_(alpha)
    if beta != 0:  # or a NaN in the bias would spread
        result.add_(bias, alpha=beta)
    return _stored(result, left.dtype, out)


def _addmm_(total: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _addmm(total, left, right, beta=beta, alpha=alpha, out=total)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value


def _attention_backward(kernel: Any, keys: Any, d_out: Tensor, *others: Any, **options: Any) -> tuple[Tensor, ...]:
    options = {name: _widened(value) for name, value in options.items()}
    gradients = kernel.call_boxed(keys, _widened(d_out), *map(_widened, others), **options)
    return tuple(one.to(d_out.dtype) for one in gradients)


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Replaces the CPU kernels of torch's own operators, so that the models and their graphs stay as they are."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for overload in ("", ".out"):
            library.impl(f"mm{overload}", _mm, "CPU")
            library.impl(f"addmm{overload}", _addmm, "CPU")
        library.impl("addmm_", _addmm_, "CPU")
        if hasattr(torch.library, "get_kernel"):  # Before torch 2.9, a kernel that is replaced cannot be called.
            kernel = torch.library.get_kernel(f"aten::{_ATTENTION_BACKWARD}", "CPU")
            library.impl(_ATTENTION_BACKWARD, functools.partial(_attention_backward, kernel), "CPU", with_keyset=True)
    try:
        yield
    finally:
        del library  # which restores torch's kernels


@contextlib.contextmanager
def where_needed(device: torch.device) -> Iterator[str]:
    """Yields the name of the dtype that the products run in."""
    if not are_needed(device):
        yield "bfloat16"
        return
    say("This CPU has no fast bfloat16 matrix products, so every side computes those in float32.")
    with in_use():
        yield "float32"
