"""How an elementwise list operator is declared."""

from collections.abc import Callable

from torch import Tensor

from fused_ops.abi.roles import Role
from fused_ops.backends.calls import JitFunction
from fused_ops.multi_tensor.specs import list_kernel
from fused_ops.runtime.specs import register_kernel

_ELEMENTWISE = JitFunction("fused_ops.kernels.lists.foreach", "elementwise")


class Formula:
    """`name` picks its branch in `kernels.lists.formulas`, and names its kernel.

    `in_torch` serves the torch backend. It is given an entry's inputs, and then its scalar, in float32 or int32.
    """

    def __init__(self, name: str, in_torch: Callable[..., Tensor], revision: int = 1) -> None:
        self.name, self.in_torch = name, in_torch
        self.kernel = register_kernel(list_kernel(name, revision, function=_ELEMENTWISE))


class ListOperator:
    """`arguments` are its lists, in the caller's order. If it writes none of them, it returns a new list."""

    def __init__(self, name: str, formula: Formula, arguments: tuple[Role, ...], scalars: str | None = None) -> None:
        self.name, self.formula, self.arguments = name, formula, arguments
        self.scalars = scalars  # the name of that argument, if it has one
        self.returns_results = not any(role.written for role in arguments)
        self.inputs = tuple(role for role in arguments if role.read)
        outputs = tuple(role for role in arguments if not role.read)
        if self.returns_results:
            outputs = (Role("out", written=True, read=False, same_dtype=True),)
        self.roles = self.inputs + outputs  # in the kernel's order
        self.result = (outputs or self.inputs)[0]
