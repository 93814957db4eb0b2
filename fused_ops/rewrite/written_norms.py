"""Recognises a norm that is written out. A layer norm is the RMS norm of x less its mean."""

from typing import Any, NamedTuple

from torch.fx import Node

from fused_ops.ops.modulation.formula import Operands
from fused_ops.rewrite.matches import ModulationMatch, Operand, operand
from fused_ops.rewrite.nodes import (
    arguments,
    cast_input,
    either_order,
    example,
    is_tensor,
    name_of,
    tensor_pairs,
)


class _Term(NamedTuple):
    """A term is x, or a statistic of it."""

    x: Operand
    is_centred: bool = False
    inner: tuple[Node, ...] = ()
    eps: float | Node = 0.0
    flaw: str | None = None

    def through(self, *nodes: Node) -> "_Term":
        return self._replace(inner=(*self.inner, *nodes))

    def joined(self, other: "_Term") -> "_Term":
        """Takes in the nodes of another reading of the same x."""
        return self.through(*other.inner)._replace(x=self.x.bypassing(*other.x.bypassed))

    def is_like(self, other: "_Term") -> bool:
        return self.x.node is other.x.node and self.is_centred == other.is_centred


def _row_reduction(node: Node, name: str, *parameters: str) -> dict[str, Any] | None:
    """Returns the arguments, if the node reduces over the last dimension alone and keeps it."""
    given = arguments(node, name, *parameters)
    if given is None or given.get("keepdim") is not True or not is_tensor(given.get("input")):
        return None
    last = example(given["input"]).dim() - 1
    dims = given.get("dim")
    listed = list(dims) if isinstance(dims, (tuple, list)) else [dims]
    return given if listed in ([-1], [last]) else None


def _variance_call(node: Node, name: str) -> _Term | None:
    given = _row_reduction(node, name, "input", "dim", "unbiased", "keepdim", "correction")
    if given is None:
        return None
    is_biased = given.get("unbiased") is False or given.get("correction") == 0
    flaw = None if is_biased else "its variance is not the biased one"
    return _Term(operand(given["input"]), is_centred=True, inner=(node,), flaw=flaw)


def _of_var_mean(node: Node, index: int) -> _Term | None:
    if name_of(node) != "getitem" or node.args[1] != index or not isinstance(node.args[0], Node):
        return None
    term = _variance_call(node.args[0], "var_mean")
    return term and term.through(node)


def _mean(node: Node) -> _Term | None:
    if given := _row_reduction(node, "mean", "input", "dim", "keepdim"):
        return _Term(operand(given["input"]), inner=(node,))
    return _of_var_mean(node, 1)


def _deviation(node: Node) -> _Term:
    """Recognises x less its mean, or else just x."""
    plain = operand(node)
    given = arguments(plain.node, "sub", "input", "other")
    if given is not None and is_tensor(given["input"]) and is_tensor(given["other"]):
        x, mean = operand(given["input"]), _mean(given["other"])
        if mean is not None and mean.x.node is x.node:
            return _Term(x, is_centred=True, inner=(plain.node, *plain.bypassed)).joined(mean)
    return _Term(plain)


def _base(node: Node, name: str, exponent: float) -> Node | None:
    """Returns what the node raises to that power, with `pow` or with the function of that name."""
    given = arguments(node, "pow", "input", "exponent")
    if given is None or given["exponent"] != exponent:
        given = arguments(node, name, "input")
    return given["input"] if given is not None and is_tensor(given["input"]) else None


def _square(node: Node) -> _Term | None:
    if base := _base(node, "square", 2):
        return _deviation(base).through(node)
    for left, right in tensor_pairs(node, "mul"):
        first, second = _deviation(left), _deviation(right)
        if first.is_like(second):
            return first.joined(second).through(node)
    return None


def _variance(node: Node) -> _Term | None:
    if given := _row_reduction(node, "mean", "input", "dim", "keepdim"):
        square = _square(given["input"])
        return square and square.through(node)
    return _variance_call(node, "var") or _of_var_mean(node, 0)


def _power_of_variance(node: Node, name: str, exponent: float) -> _Term | None:
    """Recognises (variance + eps) ** exponent."""
    if source := cast_input(node):
        term = _power_of_variance(source, name, exponent)
        return term and term.through(node)
    base = _base(node, name, exponent)
    if base is None:
        return None
    for variance, eps in either_order(base, "add"):
        if is_tensor(variance) and not is_tensor(eps) and (term := _variance(variance)):
            return term.through(base, node)._replace(eps=eps)
    return None


def _divisor(node: Node) -> _Term | None:
    for root, eps in either_order(node, "add"):
        base = _base(root, "sqrt", 0.5) if is_tensor(root) and not is_tensor(eps) else None
        if base is not None and (term := _variance(base)):
            return term.through(root, node)._replace(flaw="its eps is added outside the square root")
    return _power_of_variance(node, "sqrt", 0.5)


def find_written_norm(node: Node) -> ModulationMatch | None:
    readings = [(left, _power_of_variance(right, "rsqrt", -0.5)) for left, right in tensor_pairs(node, "mul")]
    given = arguments(node, "div", "input", "other")
    if given is not None and is_tensor(given["input"]) and is_tensor(given["other"]):
        readings.append((given["input"], _divisor(given["other"])))
    for numerator, spread in readings:
        deviation = _deviation(numerator)
        if spread is not None and spread.is_like(deviation):
            whole = spread.joined(deviation).through(node)
            return ModulationMatch(
                root=node,
                anchor=node,
                inner=whole.inner,
                operands=Operands(x=whole.x),
                norm="layer" if whole.is_centred else "rms",
                eps=whole.eps,
                flaw=whole.flaw,
            )
    return None
