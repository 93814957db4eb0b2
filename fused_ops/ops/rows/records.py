"""The tensors of a row operator, by name. Each record's order is that of the kernels' pointers."""

from collections.abc import Iterable
from typing import Generic, TypeVar

import torch
from torch import Tensor
from typing_extensions import NamedTuple  # typing's cannot be generic before Python 3.11

from fused_ops.errors import ArgumentError

_Item = TypeVar("_Item")  # a tensor, or something about one


class Meta(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


# The fields of a Meta for each tensor. A cached plan is found by these, since bare tuples take half as long to make.
MetasKey = tuple[tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device] | None, ...]


def key_of(tensors: Iterable[Tensor | None]) -> MetasKey:
    return tuple([None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors])


def metas_in(key: MetasKey) -> list[Meta | None]:
    return [None if fields is None else Meta(*fields) for fields in key]


def metas_of(tensors: Iterable[Tensor | None]) -> list[Meta | None]:
    return metas_in(key_of(tensors))


class Operands(NamedTuple, Generic[_Item]):
    x: _Item  # the first argument. With a branch, callers know it as `residual`, and the branch as `x`
    branch: _Item | None = None
    gate: _Item | None = None
    scale: _Item | None = None
    shift: _Item | None = None
    weight: _Item | None = None
    bias: _Item | None = None

    def given(self) -> dict[str, _Item]:
        return {name: item for name, item in zip(Operands._fields, self, strict=True) if item is not None}


STREAMS = ("x", "branch")  # of x's shape
MODULATION = ("gate", "scale", "shift")  # broadcast against x
AFFINE = ("weight", "bias")  # [H]


class Results(NamedTuple):
    out: Tensor | None = None
    summed: Tensor | None = None  # x + gate * branch
    mean: Tensor | None = None
    rstd: Tensor | None = None


class BackwardInputs(NamedTuple, Generic[_Item]):
    """The results' gradients, and then what forward saved."""

    d_out: _Item | None = None
    d_summed: _Item | None = None
    x: _Item | None = None  # what was normalised
    branch: _Item | None = None
    gate: _Item | None = None
    scale: _Item | None = None
    weight: _Item | None = None
    bias: _Item | None = None
    mean: _Item | None = None
    rstd: _Item | None = None

    def given(self) -> dict[str, _Item]:
        return {name: item for name, item in zip(self._fields, self, strict=True) if item is not None}

    def incoming(self) -> _Item:
        """A gradient, which has x's shape, dtype and device."""
        found = self.d_summed if self.d_out is None else self.d_out
        if found is None:
            raise ArgumentError("a backward needs d_out or d_summed")
        return found


BACKWARD_STREAMS = ("d_out", "d_summed", *STREAMS)
STATISTICS = ("mean", "rstd")


class Gradients(NamedTuple):
    x: Tensor | None = None
    branch: Tensor | None = None
    gate: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
