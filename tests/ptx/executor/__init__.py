"""Executes the PTX that Triton compiles for sm_90, with numpy, on CPU tensors. It knows nothing of fused_ops.

It stands in for Triton's CUDA driver, so Triton specialises, compiles and caches a launch as it would for a device:

    with emulating() as driver:
        kernel[grid](x, y, BLOCK=1024)
    print(driver.launches[-1].counts)

These raise `Fault`, with the instruction and its source line:

- A global access that is not aligned to its width, or that is outside every reachable tensor. Reachable are the
  arguments, and the live tensors whose address is a value in an int64 argument.
- A shared access that is misaligned, or beyond the kernel's allocation.
- A shared read or write that no barrier or `cp.async` wait has ordered after another thread's access.
- One store that puts different values in one place, unless they come from one warp and go to shared memory.
- Integer division by zero.

Registers and shared memory read as NaN until they are written. An unknown instruction raises `Unsupported` before
anything runs: give it a handler in `instructions/`, and a test in test_instructions.py. There are none for atomics,
matrix products, TMA, function calls or local memory. docs/testing.md says what a run does not prove.
"""

from emulation.errors import Fault, Unsupported

from ptx.executor.driver import Driver, emulating

__all__ = ["Driver", "Fault", "Unsupported", "emulating"]
