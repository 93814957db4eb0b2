"""What every elementwise list operator must do. test_lists.py has the engine's corner cases."""

import inspect

import pytest
import torch
from fused_ops_autotune.cases.foreach import ELEMENTWISE, oracle_of
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DEVICE,
    FLOATS,
    LIST_SHAPES,
    Guarded,
    assert_accurate,
    assert_within_rounding,
    exact,
    randn,
    strided,
    tensor,
)
from unusual_tensors import freed

import fused_ops
from fused_ops import ArgumentError, record_launches
from fused_ops.ops.foreach.operators import LIST_OPERATORS

NAMES = [name for name in ELEMENTWISE if name.startswith("foreach_") and ELEMENTWISE[name].scalars]
every_operator = pytest.mark.parametrize("name", NAMES)


def list_names(name):
    return list(inspect.signature(getattr(fused_ops, name)).parameters)[: len(ELEMENTWISE[name].arguments)]


def make_lists(name, sizes, dtype=torch.float32):
    """The last list has no value near zero."""
    lists = [[randn(size, dtype=dtype) for size in sizes] for _ in list_names(name)]
    for value in lists[-1]:
        value.masked_fill_(value.abs() < 0.1, 1)
    return lists


def expected(name, lists, scalars):
    return [oracle_of(name)([*map(exact, entry)], scalar) for *entry, scalar in zip(*lists, scalars, strict=True)]


def run(name, lists, scalars):
    results = getattr(fused_ops, name)(*lists, scalars)
    assert (results is None) == name.endswith("_")
    return lists[0] if results is None else results


def test_every_operator_is_tested_here():
    assert set(LIST_OPERATORS) == {*NAMES, "foreach_copy_"}


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@every_operator
def test_accuracy_in_one_launch(name, dtype):
    lists, scalars = make_lists(name, [3000, 0, 1031], dtype), [0.3, 2, -1.7]
    oracles, before = expected(name, lists, scalars), [[value.clone() for value in tensors] for tensors in lists]
    with record_launches() as launches:
        results = run(name, lists, scalars)
    assert [launch.kernel for launch in launches] == [name.rstrip("_")]
    for result, oracle in zip(results, oracles, strict=True):
        assert result.dtype == dtype
        assert_accurate(result, oracle)
    only_read = slice(1 if name.endswith("_") else 0, None)
    torch.testing.assert_close(lists[only_read], before[only_read], rtol=0, atol=0)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith("_")])
def test_every_form_of_the_scalars(name):
    lists = make_lists(name, [5, 7])
    same = [0.75, torch.tensor(0.75).numpy(), torch.tensor(0.75).double(), tensor([0.75]), tensor([[0.75]], torch.half)]
    each = [(0.75, -2), torch.tensor([0.75, -2]).numpy(), torch.tensor([0.75, -2]).double(), tensor([0.75, 0, -2])[::2]]
    for forms, values in [(same, [0.75, 0.75]), (each, [0.75, -2]), ([2, tensor(2, torch.int64)], [2, 2])]:
        for scalars in forms:
            for result, oracle in zip(run(name, lists, scalars), expected(name, lists, values), strict=True):
                assert_within_rounding(result, oracle, 1e-6)
    assert run(name, [[] for _ in lists], 0.75) == []


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
def test_int32_is_exact_and_wraps():
    x = [tensor([2**31 - 1, 2**24 + 1], torch.int32)] * 2
    assert [value.tolist() for value in fused_ops.foreach_add(x, x)] == [[-2, 2**25 + 2]] * 2
    assert fused_ops.foreach_mul(x, [1, 2**24 + 1])[1].tolist() == [2**31 - 2**24 - 1, 2**25 + 1]
    with pytest.raises(ArgumentError, match=r"scalars\[0\] is 0.5; expected an int32, as x\[1\] is"):
        fused_ops.foreach_mul([randn(2), x[0]], 0.5)
    with pytest.raises(ArgumentError, match=r"x1\[0\] has dtype int32"):
        fused_ops.foreach_addcdiv(x, x, x, 1)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
def test_division_by_zero_is_as_in_torch():
    x1, x2, x3 = ([tensor(values)] for values in ([1, 1, 1, 1], [1, -1, 0, 1], [0, 0, 0, float("inf")]))
    expected = tensor([float("inf"), -float("inf"), float("nan"), 1])
    torch.testing.assert_close(fused_ops.foreach_addcdiv(x1, x2, x3, 2), [expected], equal_nan=True)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_lerp_is_exact_at_both_ends(dtype):
    largest = torch.finfo(dtype).max
    x1 = torch.cat([randn(99, dtype=dtype) * 1000, tensor([largest, float("nan"), 1], dtype)])
    x2 = torch.cat([randn(99, dtype=dtype) / 1000, tensor([-largest, 1, float("inf")], dtype)])
    results = fused_ops.foreach_lerp([x1, x1], [x2, x2], weights=[0, 1])
    torch.testing.assert_close(results, [x1, x2], rtol=0, atol=0, equal_nan=True)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize("weight", [1e-4, 0.5, 0.999])
def test_a_float32_average_of_bfloat16_weights(weight):
    average, weights = randn(3000), randn(3000, dtype=torch.bfloat16)
    oracle = torch.lerp(exact(average), exact(weights), weight)
    fused_ops.foreach_lerp_([average], [weights], weight)
    assert_accurate(average, oracle)


@settings(max_examples=80)
@given(st.data(), st.sampled_from(NAMES), LIST_SHAPES)
def test_any_strides(data, name, shapes):
    torch.manual_seed(0)
    guarded, dtypes = Guarded(), [data.draw(st.sampled_from(FLOATS)) for _ in shapes]
    lists = [[strided(data, guarded, *entry) for entry in zip(shapes, dtypes, strict=True)] for _ in list_names(name)]
    for value in lists[-1]:
        value.masked_fill_(value.abs() < 0.5, 1)
    scalars = [0.25 * index - 0.25 for index in range(len(shapes))]
    oracles = expected(name, lists, scalars)
    with fused_ops.use_config(name.rstrip("_"), block=32, blocks_per_program=2, programs_per_core=2):
        results = run(name, lists, scalars)
    for result, oracle in zip(results, oracles, strict=True):
        assert_within_rounding(result, oracle, 1e-6)
    guarded.check()


@every_operator
def test_nan_stays_in_its_own_element(name):
    lists = make_lists(name, [3000, 1031])
    for place, tensors in enumerate(lists):
        tensors[0][place] = tensors[1][-1 - place] = float("nan")
    oracles = expected(name, lists, [0.3, -1.7])
    for result, oracle in zip(run(name, lists, [0.3, -1.7]), oracles, strict=True):
        assert torch.equal(result.isnan().cpu(), oracle.isnan())


@every_operator
def test_bad_input_writes_nothing(name):
    lists, last = make_lists(name, [4, 4]), list_names(name)[-1]
    before = [value.clone() for value in lists[0]]
    for spoilt, message in [
        (None, rf"{last}\[1\] is None"),
        (randn(4, dtype=torch.float64).cpu(), rf"{last}\[1\] has dtype float64"),
        (freed(randn(4)), rf"{last}\[1\] .* freed"),
        (randn(4).requires_grad_(), f"{name} is not differentiable"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            run(name, [*lists[:-1], [lists[-1][0], spoilt]], 2)
    for scalars, message in [([1], "has 1 elements; expected 2"), (randn(3), "has 3 elements"), ("12", "is '1'")]:
        with pytest.raises(ArgumentError, match=message):
            run(name, lists, scalars)
    torch.testing.assert_close(lists[0], before, rtol=0, atol=0)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize("source_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("target_dtype", FLOATS, ids=str)
def test_copy_casts_as_torch_does(target_dtype, source_dtype):
    special = tensor([float("nan"), float("inf"), -0.0, 65520, 1 + 2**-8, 1 + 3 * 2**-8, 2**-24, 2**-25, 2**-130, 3e38])
    sources = [randn(1031, dtype=source_dtype), special.to(source_dtype)]
    targets = [torch.empty_like(source, dtype=target_dtype) for source in sources]
    with record_launches() as launches:
        assert fused_ops.foreach_copy_(targets, sources) is None
    assert len(launches) == 1
    torch.testing.assert_close(targets, [x.to(target_dtype) for x in sources], rtol=0, atol=0, equal_nan=True)
    assert targets[1][2].signbit()


@pytest.mark.emulated
@settings(max_examples=30)
@given(st.data(), LIST_SHAPES)
def test_copy_with_any_strides(data, shapes):
    torch.manual_seed(0)
    guarded = Guarded()
    targets, sources = ([strided(data, guarded, s, data.draw(st.sampled_from(FLOATS))) for s in shapes] for _ in "ts")
    versions = [target._version for target in targets]
    fused_ops.foreach_copy_(targets, sources)
    for target, source, version in zip(targets, sources, versions, strict=True):
        assert torch.equal(target, source.to(target.dtype))
        assert target._version > version
    guarded.check()


def test_a_bad_copy_writes_nothing():
    targets = [torch.zeros(4, device=DEVICE) for _ in range(2)]
    for sources, message in [
        ([randn(4), randn(5)], r"targets\[1\] has shape \[4\]; expected \[5\]"),
        ([randn(4), tensor([1] * 4, torch.int32)], r"sources\[1\] has dtype int32"),
        ([randn(4), targets[0]], "share memory"),
        ([randn(4)], "targets has 2 tensors; expected 1"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            fused_ops.foreach_copy_(targets, sources)
    assert not torch.cat(targets).any()


@pytest.mark.parametrize("number", [2**31, -(2**31) - 1, float("inf"), float("nan"), 1e-9])
@pytest.mark.parametrize("form", [float, lambda number: torch.tensor(number, dtype=torch.float64)])
def test_a_scalar_that_is_no_int32_is_refused(number, form):
    x = [tensor([1, 2], torch.int32)]
    with pytest.raises(ArgumentError, match="expected an int32"):
        fused_ops.foreach_mul_(x, form(number))
    assert x[0].tolist() == [1, 2]


def test_each_scalar_need_suit_only_its_own_tensor():
    floats, integers = fused_ops.foreach_mul([tensor([1, -2]), tensor([1], torch.int32)], [1e300, -(2**31)])
    assert floats.tolist() == [float("inf"), -float("inf")]
    assert integers.tolist() == [-(2**31)]
