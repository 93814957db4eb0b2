"""The engine, under an operator that the library does not have: one with a scale for each block of elements."""

import pytest
import torch
import triton
import triton.language as tl
from support import DEVICE, Guarded, assert_near, exact, randn

from fused_ops import ArgumentError, use_backend
from fused_ops.abi import Role
from fused_ops.backends.calls import JitFunction
from fused_ops.kernels import walk
from fused_ops.multi_tensor import engine
from fused_ops.multi_tensor.configs import list_kernel
from fused_ops.multi_tensor.engine import Walk

SHARED = 128


@triton.jit(do_not_specialize=["entries", "search_steps", "chunks"])
def block_sums(
    manifest,
    entries,
    search_steps,
    chunks,
    VALUES: tl.constexpr,
    SUMS: tl.constexpr,
    SHARED: tl.constexpr,
    LISTS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    PATHS: tl.constexpr,
    EVICT: tl.constexpr,
):
    for chunk in range(tl.program_id(0), chunks, tl.num_programs(0)):
        entry, start, count = walk.locate(manifest, entries, search_steps, chunk, LISTS, CHUNK)
        values = walk.address(entry, 0, VALUES, start, 0)
        sums = walk.address(entry, 1, SUMS, start // SHARED, 0)
        for offset in range(0, count, SHARED):
            block = walk.load(values, offset + tl.arange(0, SHARED), count, EVICT)
            tl.store(sums + offset // SHARED, tl.sum(block, 0))


KERNEL = list_kernel("block_sums", 1, JitFunction(__name__, "block_sums"))


def run(values, sums, shared=SHARED):
    roles = (Role("values"), Role("sums", written=True, read=False, elements_per_value=shared))
    with engine.Batches(roles, (values, sums)) as batches:
        for batch in batches:
            batch.run(Walk(KERNEL, ("VALUES", "SUMS"), (("SHARED", shared),)), {})


def test_state_of_another_length():
    sizes, guarded = [70_000, 0, 1, 128, 129], Guarded()
    values = [randn(size) for size in sizes]
    sums = [
        guarded.make((-(-size // SHARED),), torch.float32, step=step)
        for size, step in zip(sizes, [1, 1, 1, 1, 2], strict=True)
    ]
    run(values, sums)
    for value, got in zip(values, sums, strict=True):
        padded = torch.nn.functional.pad(exact(value), (0, -len(value) % SHARED))
        assert_near(got, padded.view(-1, SHARED).sum(1), 1e-4)
    guarded.check()


def test_blocks_follow_the_logical_order():
    transposed, sums = torch.arange(2.0, device=DEVICE).repeat(SHARED).view(SHARED, 2).t(), randn(2)
    run([transposed], [sums])
    assert sums.tolist() == [0, SHARED]


def test_it_is_checked_like_any_other_list():
    values = randn(300)
    with pytest.raises(ArgumentError, match=r"sums\[0\] has shape \[2\]; expected \[3\]"):
        run([values], [randn(2)])
    with pytest.raises(ArgumentError, match="share memory"):
        run([values], [values[-3:]])
    with pytest.raises(ArgumentError, match="expected a multiple of 100"), use_backend("interpreter"):
        run([values.cpu()], [torch.ones(3)], shared=100)
