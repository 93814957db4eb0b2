"""The arguments of `norm_rope`, by name."""

from typing import Any, NamedTuple

STREAMS = ("x", "last_x")
WEIGHTS = ("weight", "last_weight")
BIASES = ("bias", "last_bias")
TABLES = ("cos", "sin")


class Operands(NamedTuple):
    """The second of two streams, and its weight and bias, are called `last`."""

    x: Any
    last_x: Any = None
    weight: Any = None
    last_weight: Any = None
    bias: Any = None
    last_bias: Any = None
    cos: Any = None
    sin: Any = None


class BackwardInputs(NamedTuple):
    d_out: Any
    x: Any
    last_x: Any
    weight: Any
    last_weight: Any
    bias: Any
    last_bias: Any
    cos: Any
    sin: Any
    statistics: Any  # [count, B, S, N or 1]: the mean if the norm has one, and then 1 / standard deviation


class Options(NamedTuple):
    eps: float
    norm: str | None
    interleaved: bool
    rotary_dim: int | None
    start: int

    @property
    def statistics(self) -> int:
        return {None: 0, "rms": 1, "layer": 2}[self.norm]


def is_across_heads(operands: Operands | BackwardInputs) -> bool:
    """Works on tensors, and on their `Meta`."""
    first = operands.bias if operands.weight is None else operands.weight
    return first is not None and bool(first.shape[0] != operands.x.shape[-1])


def tokens_of(operands: Operands | BackwardInputs) -> int:
    return operands.x.shape[1] + (0 if operands.last_x is None else operands.last_x.shape[1])
