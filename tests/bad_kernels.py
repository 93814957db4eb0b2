"""A kernel with one deliberate fault at a time, to show that each of the audit's checks can fail."""

import torch
import triton
import triton.language as tl
from fused_ops_autotune.compilers import pool
from fused_ops_autotune.compilers.jobs import Job, Pointer

from fused_ops.backends.calls import JitFunction


@triton.jit(do_not_specialize=["n"])
def faulty(x, y, n, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        lanes = start + tl.arange(0, BLOCK)
        if FAULT == "ragged":
            value = tl.load(x + lanes, lanes < n)
        elif FAULT == "odd mask":
            value = tl.load(x + lanes, (lanes & 3) == 0)
        elif FAULT == "gather":
            value = tl.load(x + (lanes * lanes) % 77)
        else:
            value = tl.load(x + lanes)
        if FAULT == "scalar mask":
            value += tl.load(x, n > 5)
        if FAULT == "float64":
            value = tl.sqrt(value.to(tl.float64) + 0.1).to(tl.float32)
        if FAULT == "round trip":
            value -= value.to(tl.bfloat16).to(tl.float32)
        if FAULT == "scalar cast":
            value += tl.load(x).to(tl.bfloat16)
        if FAULT == "unsigned shift":
            value = (value.to(tl.uint32, bitcast=True) >> 3).to(tl.float32, bitcast=True)
        if FAULT == "integer division":
            value = (value.to(tl.int32) // n).to(tl.float32)
        if FAULT == "remainder":
            value = (value.to(tl.int64) * n % 7).to(tl.float32)
        if FAULT == "log":
            value = tl.log(value)
        if FAULT == "syntax":
            value = tl.reshape(value, (2 * BLOCK,))
        if FAULT == "atomic":
            tl.atomic_add(y + lanes, value)
        elif FAULT == "ragged":
            tl.store(y + lanes, value * value, lanes < n)
        else:
            tl.store(y + lanes, value - tl.sum(value, 0))


def compiled(compilers: pool.Pool, target, fault, block, dtype=torch.float32, **changed_options):
    options = {"ascend": {"multibuffer": True}, "gpu": {"num_warps": 1}, "cpu": {}}[target.backend]
    arguments = (("n", 3), ("FAULT", fault), ("BLOCK", block))
    job = Job(
        function=JitFunction(__name__, "faulty"),
        pointers=(Pointer(dtype),) * 2,
        arguments=arguments,
        options=tuple((options | changed_options).items()),
        target=target,
        read_bytes=dtype.itemsize * block,
        written_bytes=dtype.itemsize * block,
    )
    return compilers.submit(job).result()


def findings(compilers: pool.Pool, target, fault, block, dtype=torch.float32):
    outcome = compiled(compilers, target, fault, block, dtype)
    return "; ".join(outcome.errors + outcome.slowdowns)
