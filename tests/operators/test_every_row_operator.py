"""What every row operator must do, on the catalogue's cases. An operator's own file has what only it can get wrong.

These tests share their cases, and so most of their binaries.
"""

import collections

import pytest
import torch
from fused_ops_autotune.cases.base import FLOATS
from fused_ops_autotune.cases.catalog import ROW_FAMILIES
from fused_ops_autotune.cases.modulation import ROW_NORMS
from support import (
    DEVICE,
    Guarded,
    assert_within_rounding,
    compare,
    forward_cases,
    main_kernels,
    small_call,
    tensors_in,
)
from torch.utils._pytree import tree_map_only

import fused_ops
from fused_ops.sizes import ceil_div

OPS = [op for family in ROW_FAMILIES for op in family.ops]


def cases_in_every_dtype(op):
    """Leaves out the options that have a case in only some dtypes. `check` and the executors run those."""
    by_name = collections.defaultdict(dict)
    for case in forward_cases(op):
        by_name[case.name].setdefault(case.dtype, case)
    cases = [case for by_dtype in by_name.values() if by_dtype.keys() >= set(FLOATS) for case in by_dtype.values()]
    assert cases, f"the catalogue checks {op} in only some dtypes"
    return cases


CASES = [case for op in OPS for case in cases_in_every_dtype(op)]


def case_in_16_bits(op):
    return next(case for case in forward_cases(op) if case.dtype == "bfloat16")


@pytest.mark.emulated
@pytest.mark.parametrize("case", CASES, ids=str)
def test_accuracy_in_one_launch_each_way(every_backend, case):
    arguments = small_call(case, tokens=19 if len(case.shapes[0]) == 3 else 13)  # each head is a row too
    if "x" in arguments:  # a wider spread reaches the tails of an activation
        for stream in tensors_in(arguments["x"]):
            stream.mul_(2)
    with fused_ops.record_launches() as launches:
        compare(case.op, **arguments)
    kernels = [launch.kernel for launch in launches]
    assert kernels in (main_kernels(case), [*main_kernels(case), "column_sums"])


@pytest.mark.parametrize("case", [case for case in CASES if case.dtype == "float32"], ids=str)
def test_nan_reaches_what_depends_on_it_and_nothing_else(every_backend, case):
    arguments, spoilt = small_call(case, batch=2, tokens=3), []
    first = next(one for one in tensors_in(arguments) if one.is_floating_point())
    first[(-1,) * first.dim()] = first[(0,) * first.dim()] = float("nan")

    def has_the_same_nans(got, oracle, limit):
        assert torch.equal(got.isnan().cpu(), oracle.isnan())
        spoilt.append(oracle.isnan().any())

    compare(case.op, assertion=has_the_same_nans, **arguments)
    assert any(spoilt)


@pytest.mark.parametrize("layout", [{"padding": 8, "offset": 3}, {"step": 2}], ids=["padded", "stepped"])
@pytest.mark.parametrize("op", OPS)
def test_strided_operands_between_guards(op, layout):
    guarded = Guarded()

    def laid_out(value):
        return guarded.make(value.shape, value.dtype, **layout).copy_(value)

    compare(op, **tree_map_only(torch.Tensor, laid_out, small_call(case_in_16_bits(op))))
    guarded.check()


def far_apart(value, dim, reach, storage):
    """Returns a copy in `storage`, with its last index along `dim` at least `reach` elements from its first."""
    strides = list(value.contiguous().stride())
    strides[dim] = ceil_div(reach, 16 * (value.shape[dim] - 1)) * 16
    return storage.as_strided(value.shape, strides).copy_(value)


# The norms find their rows as `modulate` does, so the executors need not compile each again.
@pytest.mark.parametrize("op", [op if op in ROW_NORMS else pytest.param(op, marks=pytest.mark.emulated) for op in OPS])
def test_offsets_past_2_to_the_31_cost_no_copy(op):
    """A CPU maps the storage lazily, so only the pages that are touched exist."""
    torch.use_deterministic_algorithms(False)
    arguments = small_call(case_in_16_bits(op), batch=3, tokens=5)
    with fused_ops.record_launches(dry_run=True) as usual:
        getattr(fused_ops, op)(**arguments)
    largest = max(tensors_in(arguments), key=torch.numel)
    storage = torch.empty(2**32 + 2**20, dtype=largest.dtype, device=DEVICE)
    # In the first of these, the stride itself passes 32 bits. In the others, only its multiples do.
    for dim, reach in [(0, 2**32), *((dim, 2**31) for dim in range(largest.dim() - 1))]:
        moved = far_apart(largest, dim, reach, storage)
        given = tree_map_only(torch.Tensor, lambda one, moved=moved: moved if one is largest else one, arguments)
        with fused_ops.record_launches() as launches:
            compare(op, assertion=assert_within_rounding, **given)
        assert launches[0].workspace_bytes == usual[0].workspace_bytes
