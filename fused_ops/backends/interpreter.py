"""Triton's interpreter, which runs the kernels on CPU tensors with no compiler. It is for checking, not for speed."""

from typing import TYPE_CHECKING

from fused_ops.backends.base import Backend, Pointers, triton_obstacle
from fused_ops.backends.targets import Target
from fused_ops.errors import warn_once
from fused_ops.runtime.tiling import Problem, clamp, power_of_two_above

if TYPE_CHECKING:
    from fused_ops.runtime.launch import Launch

_LARGE_WORK = 2**24  # elements


class Interpreter(Backend):
    """A program costs milliseconds, so its tiles are large."""

    name = "interpreter"
    device_type = "cpu"

    def obstacle(self) -> str | None:
        return triton_obstacle(compiles=False)

    def run(self, plan: "Launch", pointers: Pointers) -> None:
        from fused_ops.backends import interpreting

        if plan._problem.elements > _LARGE_WORK:
            warn_once(
                "large work is running in Triton's interpreter, which is for checking and is slow. "
                "For speed on a CPU, use the cpu backend, which needs a C compiler, or set FUSED_OPS_BACKEND=torch."
            )
        kernel, arguments = plan._bound
        interpreting.run(kernel, plan.grid, pointers, arguments)

    def row_config(self, problem: Problem, target: Target) -> dict[str, int]:
        _, seq, width = problem.shape
        block_h = clamp(power_of_two_above(width), 8, 2**14)
        rows = min(power_of_two_above(seq), 2**17 // block_h, 4096)
        return {"block_h": block_h, "block_rows": rows, "rows_per_program": rows, "hold_modulation": True}

    def sums_config(self, problem: Problem, target: Target) -> dict[str, int]:
        _, terms, width = problem.shape
        return {"block_rows": min(power_of_two_above(terms), 32), "block_h": clamp(power_of_two_above(width), 8, 2**13)}

    def list_config(self, problem: Problem, target: Target) -> dict[str, int]:
        tensors, elements = problem.shape
        return {"block": clamp(power_of_two_above(2 * elements // tensors), 1024, 2**16), "blocks_per_program": 16}

    def fixed_config(self, problem: Problem, target: Target) -> dict[str, int]:
        return {"block": 2**15, "blocks_per_program": 1}


INTERPRETER = Interpreter()
