"""foreach_addcmul, and the gradient accumulation of AccumulatingAdam."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fused_ops import reference
from fused_ops.checks import FLOATS, check_list, check_tensor, check_tensors, is_number
from fused_ops.errors import NULL_POINTER, ArgumentError
from fused_ops.multi_tensor import engine
from fused_ops.multi_tensor.batch import Batch, Walk
from fused_ops.multi_tensor.layout import Role, check_metas
from fused_ops.multi_tensor.snapshots import meta_of
from fused_ops.multi_tensor.upload import upload
from fused_ops.ops.registration import is_unobserved, refuse_forward_mode, register
from fused_ops.runtime import memory
from fused_ops.runtime.launch import announce_torch, dtype_name
from fused_ops.runtime.scope import site_for

Tensors = Sequence[Tensor]
DTYPES = (*FLOATS, torch.int32)
_FACTORS = (Role("x2", same_dtype=True), Role("x3", same_dtype=True))
_IN_PLACE = (Role("x1", written=True, dtypes=DTYPES), *_FACTORS)
_OUT_OF_PLACE = (Role("x1", dtypes=DTYPES), *_FACTORS, Role("out", written=True, same_dtype=True, read=False))
_ACCUMULATE = (Role("sums", written=True, dtypes=(torch.float32,)), Role("grads"))


def _check_scalars(scalars: Tensor, count: int) -> None:
    if scalars.numel() != count:
        raise ArgumentError(f"scalars has {scalars.numel()} elements; expected {count}, one for each tensor in x1")
    if scalars.is_complex() or scalars.dtype == torch.bool:
        raise ArgumentError(f"scalars has dtype {dtype_name(scalars.dtype)}; expected real numbers")


def _scalars_for(batch: Batch, scalars: Tensor) -> Tensor:
    """The scalars on the batch's device, in a dtype that the kernel reads."""
    device, exact = batch.site.device, batch.bucket.dtypes[0] == torch.int32
    dtype = torch.int32 if exact else torch.float32
    if scalars.device == device and scalars.dtype in ((torch.int32,) if exact else FLOATS):
        return scalars.contiguous()
    if not scalars.is_cpu:
        if exact and scalars.is_floating_point():
            raise ArgumentError(f"scalars has dtype {dtype_name(scalars.dtype)}; expected integers for int32 tensors")
        return scalars.to(device, dtype).contiguous()
    converted = scalars.to(dtype)
    if exact:
        for entry in batch.bucket.entries[(converted.double() != scalars.double()).numpy()[batch.bucket.entries]]:
            raise ArgumentError(f"scalars[{entry}] is {scalars[entry].item()}; expected an int32, as x1[{entry}] is")
    return upload(converted.numpy().tobytes(), dtype, device)


def addcmul_into(x1: Tensors, x2: Tensors, x3: Tensors, scalars: Tensor, out: Tensors | None = None) -> None:
    """Without `out`, the results replace x1."""
    _check_scalars(scalars, len(x1))
    runner = None if scalars.is_cpu else site_for(scalars.device).runner
    flat = memory.readable("scalars", scalars, runner).detach().reshape(-1)
    roles, lists = (_IN_PLACE, (x1, x2, x3)) if out is None else (_OUT_OF_PLACE, (x1, x2, x3, out))
    walk = Walk("foreach_addcmul", "lists.foreach.addcmul", (("OUT", None),) if out is None else ())
    with engine.batches(roles, lists, also_read=[("scalars", scalars)]) as batches:
        factors = [_scalars_for(batch, flat) for batch in batches]
        for batch in batches:
            batch.prepare("foreach_addcmul_" if out is None else "foreach_addcmul", walk)
        for batch, factor in zip(batches, factors, strict=True):
            if batch.has_kernels:
                batch.run(walk, (tuple(range(len(x1))),), factor)
            elif announce_torch(batch.site, walk.kernel):
                for entry, (a, b, c, *result) in batch.entries():
                    (result[0] if result else a).copy_(reference.addcmul(a, b, c, factor[entry]))


def _addcmul(x1: Tensors, x2: Tensors, x3: Tensors, scalars: Tensor) -> list[Tensor]:
    out = list(map(torch.empty_like, x1))
    runners = {device: site_for(device).runner for device in {tensor.device for tensor in out}}
    for tensor in out:
        runners[tensor.device].prepare_output(tensor)
    addcmul_into(x1, x2, x3, scalars, out)
    return out


def _fake_addcmul_(x1: Tensors, x2: Tensors, x3: Tensors, scalars: Tensor) -> None:
    _check_scalars(scalars, len(x1))
    check_metas(_IN_PLACE, [meta_of(tensors) for tensors in (x1, x2, x3)], (None,) * 3)


def _fake_addcmul(x1: Tensors, x2: Tensors, x3: Tensors, scalars: Tensor) -> list[Tensor]:
    _fake_addcmul_(x1, x2, x3, scalars)
    return list(map(torch.empty_like, x1))


_ARGUMENTS = "Tensor[] x2, Tensor[] x3, Tensor scalars"
_ADDCMUL = register(f"foreach_addcmul(Tensor[] x1, {_ARGUMENTS}) -> Tensor[]", _addcmul, _fake_addcmul, uploads=True)
_ADDCMUL_ = register(
    f"foreach_addcmul_(Tensor(a!)[] x1, {_ARGUMENTS}) -> ()", addcmul_into, _fake_addcmul_, uploads=True
)


def prepare(x1: Any, x2: Any, x3: Any, scalars: Any) -> Tensor:
    """The checks that the op's schema cannot word well. Returns the scalars as a tensor."""
    for name, tensors in (("x1", x1), ("x2", x2), ("x3", x3)):
        check_list(name, tensors)
        check_tensors(name, tensors)
    if scalars is None:
        raise ArgumentError("scalars is None; expected a sequence of numbers or a tensor", NULL_POINTER)
    if not isinstance(scalars, Tensor):
        if not isinstance(scalars, (Sequence, np.ndarray)):
            raise ArgumentError(f"scalars is {scalars!r}; expected a sequence of numbers or a tensor")
        for index, scalar in enumerate(scalars):
            if not is_number(scalar):
                raise ArgumentError(f"scalars[{index}] is {scalar!r}; expected a real number")
        scalars = torch.tensor(scalars, dtype=torch.float64, device="cpu")
    check_tensor("scalars", scalars)
    everything = [*x1, *x2, *x3, scalars]
    refuse_forward_mode(everything)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in everything):
        raise ArgumentError("an input requires grad, but foreach_addcmul is not differentiable; use torch.no_grad()")
    return scalars


def foreach_addcmul(x1: Tensors, x2: Tensors, x3: Tensors, scalars: Sequence[float] | Tensor) -> list[Tensor]:
    """[x1[i] + scalars[i] * (x2[i] * x3[i])], in one launch for each device and dtype. int32 is exact, and wraps."""
    scalars = prepare(x1, x2, x3, scalars)
    return (_addcmul if is_unobserved(itertools.chain(x1, x2, x3, [scalars])) else _ADDCMUL)(x1, x2, x3, scalars)


def foreach_addcmul_(x1: Tensors, x2: Tensors, x3: Tensors, scalars: Sequence[float] | Tensor) -> None:
    """`foreach_addcmul`, with the results stored in x1."""
    scalars = prepare(x1, x2, x3, scalars)
    (addcmul_into if is_unobserved(itertools.chain(x1, x2, x3, [scalars])) else _ADDCMUL_)(x1, x2, x3, scalars)


def _accumulate(sums: Tensors, grads: Tensors, held: Sequence[bool]) -> None:
    if len(held) != len(sums):
        raise ArgumentError(f"held has {len(held)} values; expected {len(sums)}")
    walk = Walk("accumulate", "lists.foreach.accumulate")
    with engine.batches(_ACCUMULATE, (sums, grads)) as batches:
        for batch in batches:
            batch.prepare("accumulate", walk)
        for batch in batches:
            if batch.has_kernels:
                batch.run(walk, (tuple(held),))
            elif announce_torch(batch.site, walk.kernel):
                for entry, (total, grad) in batch.entries():
                    total.copy_(total + grad if held[entry] else grad)


_ACCUMULATE_OP = register(
    "_accumulate_(Tensor(a!)[] sums, Tensor[] grads, bool[] held) -> ()", _accumulate, lambda *_: None, uploads=True
)


def accumulate_(sums: Tensors, grads: Tensors, held: Sequence[bool]) -> None:
    """sums[i] += grads[i] where held[i], and sums[i] = grads[i] elsewhere."""
    (_accumulate if is_unobserved(itertools.chain(sums, grads)) else _ACCUMULATE_OP)(sums, grads, held)
