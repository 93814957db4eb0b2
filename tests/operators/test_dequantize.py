"""What only `dequantize` can get wrong. The oracle is torch's own cast, and an index for each element's scale."""

import json

import pytest
import torch
import torch.nn.functional as F
from fused_ops_autotune.cases import shape_files
from fused_ops_autotune.cases.catalog import build
from support import DEVICE, FLOATS, assert_near, observed, randn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fused_ops
from fused_ops import ArgumentError, dequantize

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def random_codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8).to(DEVICE)


def expected(weight, scale, dtype, block):
    values = weight.view(torch.int8).cpu().view(weight.dtype).float()
    if scale is not None:
        rows, columns = (torch.arange(size) // side for size, side in zip(weight.shape, block, strict=True))
        values = values * scale.cpu().float()[rows[:, None], columns]
    return values.to(dtype)


def assert_same(got, wanted):
    """It tells -0 from 0, and takes any NaN for any other."""
    assert got.is_contiguous()
    torch.testing.assert_close(got.cpu(), wanted, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.cpu().signbit() & ~wanted.isnan(), wanted.signbit() & ~wanted.isnan())


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("coding", [E4M3, E5M2, torch.int8], ids=str)
def test_every_byte_is_decoded_as_torch_casts_it(every_backend, coding, dtype):
    weight = torch.arange(-128, 128, dtype=torch.int8).to(DEVICE).view(4, 64).view(coding)
    assert_same(dequantize(weight, dtype=dtype), expected(weight, None, dtype, None))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((130, 200), (128, 128)),
        ((5, 200), (1, 64)),
        ((37, 200), (5, 96)),  # three spans of 32
        ((7, 200), (3, 7)),
        ((37, 200), (1, 200)),
        ((7, 200), (7, 1)),
        ((3, 200), (1, 1)),
        ((7, 200), (2**40, 2**40)),
        ((3, 2100), (2, 1024)),  # wider than an accelerator's tile
    ],
    ids=str,
)
def test_each_element_gets_the_scale_of_its_block(every_backend, shape, block):
    weight = random_codes(*shape).view(E4M3)
    scale = randn(*(len(range(0, size, side)) for size, side in zip(shape, block, strict=True)))
    wanted = expected(weight, scale, torch.bfloat16, block)
    assert_same(dequantize(weight, scale, dtype=torch.bfloat16, block=block), wanted)
    if shape[0] % block[0] == shape[1] % block[1] == 0:
        assert_same(dequantize(weight, scale, dtype=torch.bfloat16), wanted)


@pytest.mark.parametrize("config", [{"block_h": 16}, {"block_h": 128, "block_rows": 4, "rows_per_program": 4}], ids=str)
@pytest.mark.parametrize("block", [(1, 64), (9, 64)], ids=str)
def test_a_tile_may_be_narrower_or_taller_than_a_block(block, config):
    weight, scale = random_codes(10, 200), randn(len(range(0, 10, block[0])), 4)
    with fused_ops.use_config("dequantize", **config):
        got = dequantize(weight, scale, dtype=torch.float32, block=block)
    assert_same(got, expected(weight, scale, torch.float32, block))


@pytest.mark.parametrize("value", [0.01, -3, 0.0, -0.0, 2.0**125])
def test_one_scale_in_any_form(every_backend, value):
    """The largest would overflow if the kernel folded e4m3's factor of 256 into it."""
    weight, scale = random_codes(7, 200).view(E4M3), torch.tensor([[value]], dtype=torch.float32, device=DEVICE)
    for form in (value, scale, scale[0], scale[0, 0], scale[None]):
        assert_same(dequantize(weight, form, dtype=torch.bfloat16), expected(weight, scale, torch.bfloat16, (7, 200)))


@pytest.mark.parametrize("grid", [(6, 1), (3, 2), (6, 2)], ids=str)
def test_transposed_and_expanded_operands(every_backend, grid):
    block = 6 // grid[0], 128 // grid[1]
    weights = random_codes(128, 6).t().view(E5M2), random_codes(1, 128).expand(6, 128).view(E5M2)
    scales = randn(grid[1], 2 * grid[0]).t()[::2], randn(1, 1).expand(grid)
    for weight, scale in zip(weights, scales, strict=True):
        assert_same(dequantize(weight, scale, dtype=torch.float32), expected(weight, scale, torch.float32, block))


@pytest.mark.parametrize(("shape", "grid"), [((0, 8), (0, 1)), ((4, 0), (4, 1)), ((0, 0), ())])
def test_an_empty_weight(every_backend, shape, grid):
    assert dequantize(random_codes(*shape), torch.ones(grid, device=DEVICE), dtype=torch.float16).shape == shape


def test_a_float8_tensor_is_only_viewed_as_bytes(every_backend):
    """An Atlas A2 has no other operator for it. The op's own code runs under the mode here."""
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "fused_ops":
                with self:
                    return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
            if any(getattr(leaf, "dtype", None) == E4M3 for leaf in tree_leaves(args)):
                seen.add(func)
            return func(*args, **kwargs or {})

    weight, scale = random_codes(200, 7).t().view(E4M3), randn(1, 1)
    with Watch():
        dequantize(weight, scale, dtype=torch.bfloat16)
    assert seen == {torch.ops.aten.view.dtype}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": None}, "weight is None"),
        ({"weight": randn(4, 6)}, "weight has dtype float32"),
        ({"weight": random_codes(24)}, "two dimensions"),
        ({"dtype": torch.float64}, "dtype is torch.float64"),
        ({"dtype": "float32"}, "dtype is 'float32'"),
        ({"scale": "1"}, "scale is of type str"),
        ({"scale": 1e39}, "finite in float32"),
        ({"scale": float("nan")}, "finite in float32"),
        ({"scale": random_codes(1)}, "scale has dtype int8"),
        ({"scale": torch.ones(1, device="meta")}, "scale is on meta"),
        ({"scale": randn(4)}, r"such as \[4, 1\] for each row"),
        ({"scale": randn(4, 2, 1)}, "one element or two dimensions"),
        ({"scale": randn(3, 1)}, "equal blocks"),
        ({"scale": randn(4, 12)}, "equal blocks"),
        ({"scale": randn(0, 1)}, "equal blocks"),
        ({"scale": randn(1).requires_grad_()}, "requires grad"),
        ({"block": (2, 2)}, "scale is not a tensor"),
        ({"scale": 2.0, "block": (2, 2)}, "scale is not a tensor"),
        ({"scale": randn(2, 2), "block": (3, 2)}, r"expected \[2, 3\]"),
        ({"scale": randn(1), "block": (4, 6)}, r"expected \[1, 1\]"),
        *[({"scale": randn(2, 3), "block": block}, "two integers") for block in (2, (2,), (2.0, 2), (True, 2), "22")],
        *[({"scale": randn(1, 1), "block": block}, "two sizes") for block in ((0, 6), (4, -6), (4, 2**63))],
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ArgumentError, match=message):
        dequantize(**{"weight": random_codes(4, 6), "dtype": torch.float32} | changes)


@pytest.mark.parametrize("device", [DEVICE, "meta"], ids=str)
def test_the_op_checks_its_arguments_too(device):
    with pytest.raises(ArgumentError, match=r"expected \[2, 3\]"):
        torch.ops.fused_ops.dequantize(random_codes(4, 6).to(device), randn(1, 1).to(device), torch.float32, [2, 2])


@pytest.mark.parametrize("name", ["weight", "scale"])
def test_freed_memory_is_refused(name):
    given = {"weight": random_codes(4, 6).view(E4M3), "scale": randn(4, 1)}
    given[name].untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match=f"{name} .* freed"):
        dequantize(**given, dtype=torch.float32)


@pytest.mark.parametrize("form", ["number", "grid", "block"])
def test_one_graph_serves_every_size(form):
    torch.compiler.reset()
    compiled = torch.compile(dequantize, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, columns in [(3, 5), (4, 7)]:
        weight, scale = random_codes(8 * rows, 32 * columns).view(E4M3), randn(rows, columns)
        if form == "number":
            scale.fill_(0.25)
        given = {"scale": 0.25 if form == "number" else scale, "block": (8, 32) if form == "block" else None}
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same(compiled(weight, **given, dtype=torch.float32), expected(weight, scale, torch.float32, (8, 32)))


def test_linear_takes_a_number_for_the_scale():
    x, weight = randn(3, 200), random_codes(7, 200)
    assert_near(fused_ops.linear(x, weight, weight_scale=0.01), F.linear(x, weight.float() * 0.01), 1e-4)
    with pytest.raises(ArgumentError, match="weight_scale has shape"):
        fused_ops.linear(x, weight, weight_scale=randn(7))


def test_a_recorded_call_becomes_a_case_of_the_same_problem(tmp_path, monkeypatch):
    weight = random_codes(130, 192).view(E5M2)
    calls = [(None, None), (0.5, None), (randn(130, 1), None), (randn(130, 3), None), (randn(2, 2), (128, 128))]
    with fused_ops.record_launches(dry_run=True):
        with monkeypatch.context() as patch, observed() as called:
            patch.setenv("FUSED_OPS_RECORD", str(tmp_path / "shapes.json"))
            for scale, block in calls:
                dequantize(weight, scale, dtype=torch.float16, block=block)
        with observed() as rebuilt:
            for case in shape_files.read(tmp_path / "shapes.json"):
                build(case, DEVICE).run()
    assert [plan.problem for plan, _ in rebuilt] == [plan.problem for plan, _ in called]

    document = json.loads((tmp_path / "shapes.json").read_text())
    document["calls"][-1]["block"] = [128, -1]
    (tmp_path / "shapes.json").write_text(json.dumps(document))
    with pytest.raises(ArgumentError, match="expected two sizes"):
        shape_files.read(tmp_path / "shapes.json")
