import pytest
import torch
from fused_ops_autotune.cases.modulation import OPERANDS
from support import (
    DEVICE,
    FLOATS,
    assert_accurate,
    assert_near,
    compare,
    exact,
    randn,
    row_operands,
    tensor,
)

import fused_ops
from fused_ops import ArgumentError, ada_layer_norm, modulate, record_launches

GATED_NORM = "gated_residual_ada_layer_norm"


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize(
    ("shape", "modulation"),
    [
        *[((3, 3, 64), m) for m in [(3, 64), (64,), (3, 1, 64), (1, 1, 64), (3, 3, 64), (1, 3, 64)]],
        *[((5, 64), m) for m in [(64,), (1, 64), (5, 64)]],
        *[((2, 3, 4, 64), m) for m in [(2, 3, 64), (2, 1, 1, 64), (1, 3, 1, 64), (2, 1, 4, 64)]],
        ((2, 1, 2, 1, 1, 2, 3, 64), (2, 1, 2, 1, 1, 2, 64)),
    ],
    ids=str,
)
def test_modulation_layouts(shape, modulation):
    compare(GATED_NORM, **row_operands(GATED_NORM, shape, torch.float32, modulation))


@pytest.mark.emulated
@pytest.mark.parametrize(
    "absent", [["gate"], ["scale"], ["shift"], ["weight"], ["bias"], OPERANDS[GATED_NORM][2:]], ids=str
)
def test_optional_operands(absent):
    given = row_operands(GATED_NORM, (2, 5, 64), torch.float32)
    compare(GATED_NORM, **{name: value for name, value in given.items() if name not in absent})


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize(
    "absent", [["scale"], ["shift"], ["scale", "shift"], ["scale", "shift", "weight", "bias"]], ids=str
)
@pytest.mark.parametrize("op", ["ada_layer_norm", "ada_rms_norm"])
def test_a_norm_takes_none_for_scale_and_shift(op, absent):
    def norm(x, scale=None, shift=None, **affine):
        return getattr(fused_ops, op)(x, scale, shift, **affine)

    given = row_operands(op, (2, 5, 64), torch.float32)
    compare(op, **{name: value for name, value in given.items() if name not in absent}, function=norm)


@pytest.mark.emulated
@pytest.mark.parametrize("op", ["modulate", "gated_residual", GATED_NORM])
def test_each_gradient_alone(op):
    for name in OPERANDS[op]:
        compare(op, **row_operands(op, (2, 5, 64), torch.float32), frozen=set(OPERANDS[op]) - {name})


def test_wide_rows_loop():
    compare("ada_layer_norm", **row_operands("ada_layer_norm", (1, 2, 48000), torch.float32))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("row", "expected"),
    [([40000, 40001, 40002, 40003], [-1.342, -0.447, 0.447, 1.342]), ([10, 11, 12], [-1.225, 0, 1.225])],
)
def test_variance_neither_cancels_nor_counts_padding(row, expected):
    zeros = tensor([0.0] * len(row))
    assert_near(ada_layer_norm(tensor([row]), zeros, zeros), [expected], 1e-3)


@pytest.mark.emulated
@pytest.mark.parametrize("width", [1, 56, 1152, 2432])
def test_a_constant_row_has_exactly_its_value_as_mean(width):
    """The rows have every mantissa of bfloat16. An error of one bit in a mean would be multiplied by 1,000."""
    x = (-1024 - 8 * torch.arange(128.0, device=DEVICE))[None, :, None].repeat(1, 1, width).bfloat16()
    assert not ada_layer_norm(x, None, None).any()


@pytest.mark.parametrize("size", [1e-12, 1e15])
def test_backward_of_a_norm_at_any_scale(size):
    given = row_operands("ada_layer_norm", (2, 5, 64), torch.float32)
    compare("ada_layer_norm", **given | {"x": given["x"] * size})


@pytest.mark.emulated
def test_looping_variance_does_not_cancel():
    x = tensor([[40000.0, 40001, 40002, 40003] * 5])
    with fused_ops.use_config("ada_layer_norm_forward", block_h=8):
        assert_near(ada_layer_norm(x, x[0] * 0, x[0] * 0), [[-1.342, -0.447, 0.447, 1.342] * 5], 2e-3)


@pytest.mark.emulated
def test_backward_keeps_float32_statistics_and_sums():
    given = row_operands("ada_layer_norm", (1, 4096, 1152), torch.bfloat16)
    compare("ada_layer_norm", **given | {"x": (100 + randn(1, 4096, 1152)).bfloat16()})


@pytest.mark.emulated
def test_last_partial_block_reaches_every_gradient():
    given = {name: t.requires_grad_() for name, t in row_operands(GATED_NORM, (1, 1031, 32), torch.float32).items()}
    last = {name: (t[:, -1:] if t.dim() == 3 else t).detach().requires_grad_() for name, t in given.items()}
    seed = randn(32)
    for operands in (given, last):
        with fused_ops.use_config(f"{GATED_NORM}_backward", block_rows=128, rows_per_program=256):
            (fused_ops.gated_residual_ada_layer_norm(**operands)[0][0, -1] * seed).sum().backward()
    for name in OPERANDS[GATED_NORM][2:]:
        assert given[name].grad.any()
        assert_near(given[name].grad, last[name].grad, 1e-5)


@pytest.mark.emulated
def test_chunks_and_slices_cost_no_copy_and_keep_samples_apart():
    shift, scale, *_ = randn(3, 6 * 64).chunk(6, dim=1)
    given = {"x": randn(3, 7, 64)[:, 2:5], "scale": scale, "shift": shift}
    with record_launches() as launches:
        compare("ada_layer_norm", **given)
    assert [launch.kernel for launch in launches] == [
        "ada_layer_norm_forward",
        "ada_layer_norm_backward",
        "column_sums",
    ]
    assert launches[0].workspace_bytes == 0


@pytest.mark.parametrize("op", OPERANDS)
def test_transposed_input(op):
    given = row_operands(op, (2, 19, 500), torch.bfloat16) | {
        OPERANDS[op][0]: randn(2, 500, 19, dtype=torch.bfloat16).mT
    }
    compare(op, **given)


@pytest.mark.parametrize("op", ["modulate", "ada_layer_norm"])
@pytest.mark.parametrize("seq", [150, 2048])
def test_transposed_input_of_whole_tiles_and_cut_ones(op, seq):
    given = row_operands(op, (1, seq, 200), torch.bfloat16) | {"x": randn(1, 200, seq, dtype=torch.bfloat16).mT}
    compare(op, **given)


@pytest.mark.emulated
@pytest.mark.parametrize(
    "after",
    [torch.sum, lambda y: torch.cat([y, y.detach()], -1).square().sum(), lambda y: y.mT.contiguous().cumsum(-1).sum()],
)
def test_strided_incoming_gradient(after):
    given = [randn(*shape).requires_grad_() for shape in [(2, 5, 16), (2, 1, 16), (2, 1, 16)]]
    x, scale, shift = wide = [exact(value).requires_grad_() for value in given]
    after(ada_layer_norm(*given)).backward()
    after(torch.nn.functional.layer_norm(x, (16,)) * (1 + scale) + shift).backward()
    for value, oracle in zip(given, wide, strict=True):
        assert_accurate(value.grad, oracle.grad, 1e-5)


@pytest.mark.emulated
def test_only_the_new_residual_is_used():
    given = {name: t.requires_grad_() for name, t in row_operands(GATED_NORM, (2, 5, 16), torch.float32).items()}
    fused_ops.gated_residual_ada_layer_norm(**given)[1].sum().backward()
    assert_near(given["residual"].grad, torch.ones(2, 5, 16))
    assert_near(given["gate"].grad, given["x"].sum(1))
    assert given["scale"].grad is None


@pytest.mark.emulated
def test_statistics():
    x = randn(2, 50, 64, dtype=torch.bfloat16).requires_grad_()
    _, mean, rstd = ada_layer_norm(x, randn(64), randn(64), return_stats=True)
    assert (mean.dtype, mean.requires_grad, rstd.requires_grad) == (torch.bfloat16, False, False)
    assert_accurate(mean, exact(x).mean(-1, keepdim=True))
    assert_accurate(rstd, (exact(x).var(-1, correction=0, keepdim=True) + 1e-5).rsqrt())


@pytest.mark.emulated
@pytest.mark.parametrize(("x_dtype", "other"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_mixed_dtypes_under_autocast(x_dtype, other):
    given = row_operands(GATED_NORM, (2, 9, 128), other) | {"residual": randn(2, 9, 128, dtype=x_dtype)}
    with torch.autocast(DEVICE.type, torch.bfloat16):
        compare(GATED_NORM, **given)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_every_16_bit_value_is_read_and_rounded_correctly(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(64, 1024)
    expected = (values.float() * 1.5).to(dtype)  # exact in float32, and half of them are ties
    x, half = values.to(DEVICE), tensor([0.5] * 1024)
    for got in (modulate(x, half), fused_ops.gated_residual_ada_rms_norm(x, x, half)[1]):
        torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(0, 4, 8), (2, 0, 8), (2, 4, 0)])
@pytest.mark.parametrize("op", OPERANDS)
def test_empty_input(op, shape):
    given = {name: value.requires_grad_() for name, value in row_operands(op, shape, torch.float32).items()}
    results = getattr(fused_ops, op)(**given)
    out = results[0] if isinstance(results, tuple) else results
    out.sum().backward()
    assert out.shape == shape
    assert all(torch.equal(value.grad, torch.zeros_like(value)) for value in given.values())


def test_same_input_gives_same_bits():
    """Many programs really race: on a CPU, there are more threads than there are likely to be free cores."""
    given = [value.requires_grad_() for value in row_operands("ada_layer_norm", (4, 1500, 64), torch.float32).values()]
    seed, before = randn(4, 1500, 64), torch.get_num_threads()
    torch.set_num_threads(8)
    try:
        with record_launches() as launches:
            first, *others = (torch.autograd.grad(ada_layer_norm(*given), given, seed) for _ in range(20))
    finally:
        torch.set_num_threads(before)
    assert all(launch.backend in ("cpu", "gpu", "ascend") for launch in launches)
    assert launches[1].grid[0] >= 8
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)


def test_negated_view_is_resolved():
    x = randn(2, 3, 8)
    assert torch.equal(modulate(torch._neg_view(x)), -x)


def test_second_and_forward_derivatives_are_refused():
    x = randn(2, 3, 8).requires_grad_()
    (gradient,) = torch.autograd.grad(ada_layer_norm(x, randn(8), randn(8)).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ArgumentError, match="forward-mode"):
        modulate(torch.autograd.forward_ad.make_dual(randn(2, 8), randn(2, 8)))


def _freed(*shape):
    value = randn(*shape)
    value.untyped_storage().resize_(0)
    return value


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("x", lambda: randn(8), "rank 2 or more"),
        ("x", lambda: randn(2, 3, 8).int(), "x has dtype int32"),
        ("x", lambda: torch.randn(2, 3, 8, dtype=torch.complex64), "complex64"),
        ("x", lambda: torch.randn(2, 3, 8).to_sparse(), "sparse"),
        ("x", lambda: _freed(2, 3, 8), "storage has been freed"),
        ("x", lambda: [1.0], "x is of type list"),
        ("x", lambda: None, "x is None"),
        ("scale", lambda: randn(3, 8), r"scale has shape \[3, 8\]; expected \[2, 8\]"),
        ("scale", lambda: randn(), r"scale has shape \[\]"),
        ("shift", lambda: randn(2, 3, 1), "shift has shape"),
        ("shift", lambda: torch.empty(2, 8, device="meta"), "shift is on meta"),
        ("weight", lambda: randn(7), r"weight has shape \[7\]; expected \[8\]"),
        ("eps", lambda: -1.0, "eps is -1.0"),
        ("eps", lambda: float("nan"), "eps is nan"),
    ],
)
def test_bad_input(name, make, message):
    with record_launches() as launches, pytest.raises(ArgumentError, match=message):
        ada_layer_norm(**row_operands("ada_layer_norm", (2, 3, 8), torch.float32) | {name: make()})
    assert not launches


@pytest.mark.parametrize(
    ("ours", "theirs"), [(fused_ops.nn.AdaLayerNorm, torch.nn.LayerNorm), (fused_ops.nn.AdaRMSNorm, torch.nn.RMSNorm)]
)
def test_modules_load_torch_checkpoints(ours, theirs):
    plain, fused = theirs(64, eps=1e-3), ours(64, eps=1e-3, elementwise_affine=True, device=DEVICE)
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter)
    fused.load_state_dict(plain.state_dict())
    x, scale, shift = randn(2, 5, 64), randn(2, 1, 64), randn(2, 1, 64)
    assert_accurate(fused(x, scale, shift), plain.double()(exact(x)) * (1 + exact(scale)) + exact(shift))
    assert_accurate(fused(x, None, None), plain(exact(x)))
    assert not list(ours(64).parameters())
    with pytest.raises(ArgumentError, match="last size of 32"):
        ours(32)(x, scale, shift)


@pytest.mark.parametrize("op", OPERANDS)
def test_a_vectorized_jacobian(op):
    given = row_operands(op, (2, 2, 4), torch.float32)

    def function(*operands):
        return getattr(fused_ops, op)(**dict(zip(given, operands, strict=True)))

    together, one_by_one = (
        torch.autograd.functional.jacobian(function, tuple(given.values()), vectorize=vectorize)
        for vectorize in (True, False)
    )
    torch.testing.assert_close(together, one_by_one)
