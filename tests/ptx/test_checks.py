"""Each of the executor's checks can fail."""

import gc
import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from ptx.executor import Fault, Unsupported
from ptx.executor.shared_memory import Access, SharedMemory


@triton.jit
def copy(source, target, skip, LISTED: tl.constexpr = False):
    if LISTED:
        source = tl.multiple_of(tl.load(source).to(tl.pointer_type(tl.float32)), 16)
    lanes = tl.arange(0, 1024)
    tl.store(target + lanes, tl.load(source + skip + lanes))


@triton.jit
def store_at_quotients(target, divisor):
    lanes = tl.arange(0, 128)
    tl.store(target + lanes // divisor, lanes)


@triton.jit
def row_sums(source, target, rows):
    for row in tl.range(rows, num_stages=3):
        tl.store(target + row, tl.sum(tl.load(source + row * 1024 + tl.arange(0, 1024))))


def test_an_access_outside_the_arguments(driver):
    x, y = torch.zeros(2048), torch.zeros(1024)
    copy[(1,)](x, y, 1024)
    with pytest.raises(Fault, match=r"copy: global read out of bounds.*ld\.global.*test_checks\.py:\d+"):
        copy[(1,)](x, y, 1025)
    with pytest.raises(Fault, match="read out of bounds"):
        copy[(1,)](x[4:], y, -1)
    with pytest.raises(Fault, match="write out of bounds"):
        copy[(1,)](x, y[:1023], 0)


def test_an_access_through_a_table_of_addresses(driver):
    x, y = torch.ones(2048), torch.zeros(1024)
    table, misaligned = torch.tensor([x.data_ptr()]), x[1:]
    copy[(1,)](table, y, 1024, LISTED=True)
    assert y.eq(1).all()
    with pytest.raises(Fault, match="read out of bounds"):
        copy[(1,)](table, y, 1040, LISTED=True)
    with pytest.raises(Fault, match="misaligned global read of 16 bytes"):
        copy[(1,)](torch.tensor([misaligned.data_ptr()]), y, 0, LISTED=True)
    del x, misaligned
    gc.collect()  # the exceptions above refer to them
    with pytest.raises(Fault, match="read out of bounds"):
        copy[(1,)](table, y, 0, LISTED=True)


@pytest.mark.parametrize(("divisor", "problem"), [(2, "different values to one place"), (0, "division by zero")])
def test_a_contested_store_and_a_division_by_zero(driver, divisor, problem):
    with pytest.raises(Fault, match=problem):
        store_at_quotients[(1,)](torch.zeros(128, dtype=torch.int32), divisor)


def sums_with_damage(driver, monkeypatch, pattern, replacement):
    x, sums = torch.randn(5, 1024), torch.empty(5)
    row_sums[(1,)](x, sums, 5)
    torch.testing.assert_close(sums, x.sum(1), rtol=0, atol=1e-4)
    ptx_of = driver.ptx_of
    monkeypatch.setattr(driver, "ptx_of", lambda metadata: re.sub(pattern, replacement, ptx_of(metadata)))
    row_sums[(1,)](x, sums, 5)
    return sums


@pytest.mark.parametrize(
    ("pattern", "replacement", "error", "message"),
    [
        (r"bar\.sync.*", "", Fault, "no barrier or wait"),
        (r"wait_group\s+\d+", "wait_group 9", Fault, "no barrier or wait"),
        (r", global_smem;", ", 65536;", Fault, "shared access out of bounds"),
        (r", global_smem;", ", 2;", Fault, "misaligned shared access"),
        (r"shfl\.", "other.", Unsupported, "unknown instruction other"),
        (r"add\.f32", "add.rz.f32", Unsupported, "unknown instruction add.rz"),
    ],
)
def test_damaged_code(driver, monkeypatch, pattern, replacement, error, message):
    with pytest.raises(error, match=message):
        sums_with_damage(driver, monkeypatch, pattern, replacement)


@pytest.mark.parametrize("removed", [r"cp\.async\.c[ag]\..*", r"shfl\.sync.*"], ids=["shared memory", "a register"])
def test_what_was_never_written_is_nan(driver, monkeypatch, removed):
    assert sums_with_damage(driver, monkeypatch, rf"(@%p\d+ )?{removed}", "").isnan().all()


def by(*threads):
    """Returns an access of one block's threads, all to the same place."""
    zeros = np.zeros(len(threads), np.int64)
    return Access(blocks=zeros, threads=np.array(threads, np.int32), addresses=zeros)


def words(*values):
    return np.array(values, np.uint32)[:, None].view(np.uint8)


HAZARDS = {
    "no barrier or wait has ordered": ("write", "read"),
    "may still be reading": ("read", "write"),
    "races with an earlier one": ("write", "write"),
}


@pytest.mark.parametrize("problem", HAZARDS)
@pytest.mark.parametrize(
    ("second_thread", "barrier", "is_ordered"),
    [
        (0, None, True),
        (1, None, False),
        (1, SharedMemory.warp_barrier, True),
        (32, SharedMemory.warp_barrier, False),
        (32, SharedMemory.block_barrier, True),
    ],
)
def test_what_orders_two_shared_accesses(problem, second_thread, barrier, is_ordered):
    shared = SharedMemory(blocks=1, size=16, cell_bytes=4)

    def access(action, thread):
        if action == "read":
            shared.read(by(thread), width=4)
        else:
            shared.write(by(thread), words(thread))

    first, second = HAZARDS[problem]
    access(first, 0)
    if barrier:
        barrier(shared)
    if is_ordered:
        access(second, second_thread)
        assert shared.read(by(second_thread), width=4).tolist() == words(second_thread * (second == "write")).tolist()
    else:
        with pytest.raises(Fault, match=problem):
            access(second, second_thread)


def test_warps_that_store_to_one_shared_place_must_agree():
    SharedMemory(blocks=1, size=16, cell_bytes=4).write(by(0, 32), words(7, 7))
    with pytest.raises(Fault, match="warps write different values"):
        SharedMemory(blocks=1, size=16, cell_bytes=4).write(by(0, 32), words(7, 8))
