"""Executes the last HIVM of a kernel for an Atlas A2, with numpy, on CPU tensors.

It stands in for Triton-Ascend's driver, so a launch is specialised, compiled and cached as it would be for a device:

    with emulating(Driver("Ascend910B2", cores=2)) as driver:
        kernel[grid](x, y, BLOCK=1024)
    print(driver.launches[-1].counts)

These raise `Fault`, with the operation and its line:

- An access outside every reachable tensor, or outside its allocation in the unified buffer.
- Two pipes that touch the same 32-byte block of that buffer, with no flag or barrier between them.
- A wait for a flag that is not set, and a flag that is set twice or left set.
- A result that overwrites its own input before that is read, and a view that is not what its type says.
- A scalar store to global memory, and integer division by zero.

The unified buffer reads as NaN until it is written, and so does an operation's scratch space. An unknown operation or
mode raises `Unsupported`: give it a rule in `rules/`. docs/testing.md says what a run does not prove.
"""

from hivm.executor.driver import Driver, emulating

__all__ = ["Driver", "emulating"]
