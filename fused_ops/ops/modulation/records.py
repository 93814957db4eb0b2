"""The tensors of these operators, by name. Each record's order is that of the kernels' pointers."""

from typing import Generic, TypeVar

from typing_extensions import NamedTuple  # typing's cannot be generic before Python 3.11

from fused_ops.errors import ArgumentError

_Item = TypeVar("_Item")  # a tensor, or something about one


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


RESULTS = ("out", "summed", "mean", "rstd")  # `summed` is x + gate * branch


class BackwardInputs(NamedTuple, Generic[_Item]):
    """Holds the results' gradients, and then what forward saved."""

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
        """Returns a gradient, which has x's shape, dtype and device."""
        found = self.d_summed if self.d_out is None else self.d_out
        if found is None:
            raise ArgumentError("a backward needs d_out or d_summed")
        return found


BACKWARD_STREAMS = ("d_out", "d_summed", *STREAMS)
STATISTICS = ("mean", "rstd")
