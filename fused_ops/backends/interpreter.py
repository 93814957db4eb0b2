"""Triton's interpreter, which runs the kernels on CPU tensors with no compiler. It is for checking, not for speed."""

from fused_ops.backends.base import Backend, triton_obstacle
from fused_ops.backends.calls import KernelCall, Pointers
from fused_ops.errors import warn_once

_LARGE_WORK = 2**24  # elements


class Interpreter(Backend):
    name = "interpreter"
    device_type = "cpu"

    def obstacle(self) -> str | None:
        return triton_obstacle(compiles=False)

    def run(self, call: KernelCall, pointers: Pointers) -> None:
        from fused_ops.backends import interpreting

        if call.elements > _LARGE_WORK:
            warn_once(
                "large work is running in Triton's interpreter, which is for checking and is slow. "
                "For speed on a CPU, use the cpu backend, which needs a C compiler, or set FUSED_OPS_BACKEND=torch."
            )
        interpreting.run(call.kernel, call.grid, pointers, call.triton_arguments)


INTERPRETER = Interpreter()
