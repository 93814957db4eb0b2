"""The expressions that the compile backends recognise, and the near misses that they must leave alone."""

import inspect
import warnings

import pytest
import torch
import torch.nn.functional as F
from graph_support import compare, formulas, fresh_compiler, quick_kernels, without_code_generation  # noqa: F401
from support import DEVICE, randn

import fused_ops

pytestmark = pytest.mark.usefixtures("formulas")

# All equal, so that an operand matched against the wrong dimension still fits, and gives wrong values.
B = S = H = 8
SHAPES = {
    **dict.fromkeys(("x", "y", "tokens"), (B, S, H)),
    **dict.fromkeys(("scale", "shift", "gate"), (B, 1, H)),
    **dict.fromkeys(("w", "b"), (H,)),
    "matrix": (S, H),
    "column": (B, S, 1),
    "frames": (B, 2, S, H),
}
LAYER, RMS = "ada_layer_norm", "ada_rms_norm"
GATED_LAYER, GATED_RMS = "gated_residual_ada_layer_norm", "gated_residual_ada_rms_norm"


def inputs_of(function, dtype=torch.float32, **dtypes):
    names = inspect.signature(function).parameters
    return {name: randn(*SHAPES[name], dtype=dtypes.get(name, dtype)).requires_grad_() for name in names}


def cases(**by_name):
    return pytest.mark.parametrize(("function", "expected"), by_name.values(), ids=list(by_name))


def ln(x, *affine):
    return F.layer_norm(x, (H,), *affine)


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)


def centred_ln(x):
    centred = x - x.mean(dim=2, keepdim=True)
    return centred / torch.sqrt((centred * centred).mean(dim=[-1], keepdim=True) + 0.1)


def var_mean_ln(x):
    variance, mean = torch.var_mean(x, dim=-1, keepdim=True, correction=0)
    return (0.1 + variance) ** -0.5 * (x - mean)


def split_streams(x, scale, shift, gate):
    text, image = ln(x).split([3, S - 3], dim=1)
    return text * (1 + scale) + shift, image * (1 + gate) + shift


def shared_norm(x, scale, shift, gate):
    normed = ln(x)
    return normed * (1 + scale) + shift, normed * (1 + gate)


def embedding_between(x, y, gate, matrix):
    x = x + gate * y
    scale = F.embedding(torch.arange(B, device=x.device), matrix)[:, None]
    return ln(x) * (1 + scale)


def written_through_a_view(x, y, gate):
    x = x.mT + gate * y
    x.mT.reshape(-1)[:3] = 7  # a view only in eager's layout
    return F.linear(x, y[0])


def residual_then(norm):
    def function(x, y, gate, scale, shift):
        x = x + gate * y
        return (norm(x) * (1 + scale) + shift) * x

    return function


@cases(
    layer_norm=(lambda x, scale, shift: ln(x) * (1 + scale) + shift, [LAYER]),
    other_order=(lambda x, scale, shift: shift + (scale + 1.0) * ln(x), [LAYER]),
    methods=(lambda x, scale, shift: ln(x).mul(scale.add(1)).add(shift), [LAYER]),
    functions=(lambda x, scale, shift: torch.add(torch.mul(ln(x), other=1 + scale), shift), [LAYER]),
    addcmul=(lambda x, scale, shift: torch.addcmul(shift, 1 + scale, ln(x)), [LAYER]),
    distributed=(lambda x, scale, shift: (n := ln(x)) + n * scale + shift, [LAYER]),
    no_shift=(lambda x, scale: ln(x) * (1 + scale), [LAYER]),
    no_scale=(lambda x, shift: ln(x) + shift, [LAYER]),
    weights=(lambda x, scale, shift, w, b: ln(x, w, b, 0.1) * (1 + scale) + shift, [LAYER]),
    weights_after=(lambda x, scale, w, b: (b + w * ln(x)) * (1 + scale), [LAYER]),
    builtin=(lambda x, scale: torch.layer_norm(x, [H], None, None, 0.1, False) * (1 + scale), [LAYER]),
    centred=(lambda x, scale, shift: centred_ln(x) * (1 + scale) + shift, [LAYER]),
    var_mean=(lambda x, scale: var_mean_ln(x) * (1 + scale), [LAYER]),
    var=(lambda x: (x - x.mean(-1, True)) / (x.var(-1, unbiased=False, keepdim=True) + 0.1).sqrt(), [LAYER]),
    rms_call=(lambda x, scale, shift, w: F.rms_norm(x, (H,), w, 0.1) * (1 + scale) + shift, [RMS]),
    rms_default_eps=(lambda x, scale: F.rms_norm(x * 1e-4, (H,)) * (1 + scale), [RMS]),
    rms_written=(lambda x, scale, w: rms(x) * w * (1 + scale), [RMS]),
    rms_alone=(lambda x, w: w * (x / (x.square().mean(-1, keepdim=True) + 0.1) ** 0.5), [RMS]),
    rms_with_bias=(lambda x, w, b: rms(x) * w + b, [RMS]),
    per_token=(lambda x, tokens, y: ln(x) * (1 + tokens) + y, [LAYER]),
    shared=(lambda x, w, b: ln(x) * (1 + w) + b, [LAYER]),
    right_aligned=(lambda x, matrix: ln(x) * (1 + matrix) + matrix, [LAYER]),
    right_aligned_frames=(lambda frames, scale: ln(frames) * (1 + scale[:2]), [LAYER]),
    unsqueezed=(lambda x, matrix: ln(x) * (1 + matrix)[:, None] + matrix.unsqueeze(1), [LAYER]),
    sliced_before=(lambda x, scale, shift: ln(x[:, 3:]) * (1 + scale) + shift, [LAYER]),
    sliced_after=(lambda x, scale, shift: ln(x)[:, 3:] * (1 + scale) + shift, [LAYER]),
    viewed_after=(lambda x, w: ln(x.transpose(0, 1)).view(-1, H) * (1 + w), [LAYER]),
    split=(split_streams, [LAYER, LAYER]),
    shared_norm=(shared_norm, [LAYER, LAYER]),
    modulation=(lambda x, scale, shift: x * (1 + scale) + shift, ["modulate"]),
    gate=(lambda x, y, gate: x + gate * y, ["gated_residual"]),
    gate_other_order=(lambda x, y, tokens: y * tokens + x, ["gated_residual"]),
    gate_addcmul=(lambda x, y, matrix: x.addcmul(y, matrix), ["gated_residual"]),
    gate_then_layer_norm=(residual_then(ln), [GATED_LAYER]),
    embedding_between=(embedding_between, [GATED_LAYER]),
    gate_then_rms=(residual_then(rms), [GATED_RMS]),
    sum_then_norm=(lambda x, y, w, b: ln(x + y, w, b), [GATED_LAYER]),
    free_layout=(lambda x, y, gate, matrix: F.linear(x.mT + gate * y, matrix), ["gated_residual"]),
    viewed_transposed=(lambda x, y, gate: (x.mT + gate * y).mT.view(-1), ["gated_residual"]),
    dropout_mask=(lambda x, y, gate: F.dropout(x.mT + gate * y), ["gated_residual"]),
    strides_passed_on=(lambda x, y, gate: ((x.mT + gate * y).tanh() * 2).as_strided((H,), (1,)), ["gated_residual"]),
    written_through_a_view=(written_through_a_view, ["gated_residual"]),
    transposed_modulation=(lambda x, scale, shift: x.mT * (1 + scale) + shift, ["modulate"]),
)
def test_recognised(function, expected):
    report, launched = compare(function, inputs_of(function))
    assert launched == [expression.operator for expression in report.fused] == expected
    assert report.skipped == []


def wan_block(x, y, gate, scale, shift):
    x = (x.float() + y * gate).type_as(x)
    return (ln(x.float()) * (1 + scale) + shift).type_as(x) * x


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@cases(
    around_the_norm=(lambda x, y: ln(x.float()).to(x.dtype) * (1 + y), [LAYER]),
    around_rms=(lambda x, y: rms(x.to(torch.float32)).type_as(x) * (1 + y), [RMS]),
    promoted=(lambda x, scale, shift: ln(x) * (1 + scale) + shift, [LAYER]),
    promoted_sum=(residual_then(ln), [GATED_LAYER]),
    around_both=(wan_block, [GATED_LAYER]),
)
def test_float32_modulation_of_a_16_bit_stream(function, expected, dtype):
    assert compare(function, inputs_of(function, x=dtype, y=dtype), precision=dtype).launched == expected


def test_a_float32_result_is_not_rounded_to_the_streams_dtype():
    def function(x, scale):
        return ln(x.float()) * (1 + scale)

    inputs = {name: value.detach() for name, value in inputs_of(function, x=torch.bfloat16).items()}
    assert compare(function, inputs, precision=torch.float32).launched == [LAYER]


@pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])
@pytest.mark.parametrize("stream", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(stream, inside):
    def function(x, scale, gate, matrix):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=inside or torch.is_autocast_enabled(DEVICE.type)):
            x = x + gate * F.linear(ln(x) * (1 + scale), matrix / 3)
            return x * (ln(x) * (1 + F.linear(scale, matrix / 3))).tanh()

    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=not inside):
        launched = compare(function, inputs_of(function, x=stream), precision=torch.bfloat16).launched
    assert launched == [LAYER, GATED_LAYER]


def written_between(x, scale):
    x = x.clone()
    normed = ln(x.detach())
    x[:, 0].mul_(torch.arange(H, device=x.device))
    return normed * (1 + scale), x


def table_rescaled(matrix, w):
    table = matrix.detach().clone()
    normed = ln(table, None, None, 1.0)
    rows = F.embedding(torch.arange(S, device=table.device), table, max_norm=0.1)
    return normed * (1 + w), rows


def activated_in_place(x, scale):
    x = x.detach().clone()
    normed = ln(x)
    F.relu(x, True)
    return normed * (1 + scale), x


def factor_written(x, scale):
    factor = 1 + scale
    factor[0] = 5
    return ln(x) * factor


def norm_without_grad(x, scale):
    with torch.no_grad():
        normed = ln(x)
    return normed * (1 + scale)


def scale_overwritten(x, scale):
    scale = scale.clone()
    out = ln(x) * (1 + scale)
    scale.zero_()
    return out, scale


def transposed_in_place(x, scale):
    return (ln(x) * (1 + scale)).transpose_(0, 1)


def updated_in_place(x, y, gate):
    alias = x = x.clone()
    x += gate * y
    return alias


@cases(
    unbiased=(lambda x: (x - x.mean(-1, True)) * (x.var(-1, keepdim=True) + 0.1).rsqrt(), "not the biased"),
    eps_outside=(lambda x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.1), "outside the square root"),
    negative_eps=(lambda x: (z := x + 9) * (z.pow(2).mean(-1, keepdim=True) + -0.5).rsqrt(), "its eps is -0.5"),
    no_one=(lambda x, scale, shift: ln(x) * scale + shift, "not written as 1 + scale"),
    two=(lambda x, scale, shift: ln(x) * (2 + scale) + shift, "not written as 1 + scale"),
    minus=(lambda x, scale, shift: ln(x) * (1 - scale) + shift, "not written as 1 + scale"),
    alpha=(lambda x, scale: ln(x) * scale.add(1, alpha=2), None),
    gate_alpha=(lambda x, y, gate: torch.add(x, gate * y, alpha=2), None),
    addcmul_value=(lambda x, y, gate: torch.addcmul(x, gate, y, value=2), None),
    other_dimension=(lambda x: x * (x.pow(2).mean(1, keepdim=True) + 0.1).rsqrt(), None),
    no_keepdim=(lambda x: x * (x.pow(2).mean(-1) + 0.1).rsqrt(), None),
    other_tensor=(lambda x, y: x * (y.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt(), None),
    not_centred=(lambda x: x * (x.var(-1, unbiased=False, keepdim=True) + 0.1).rsqrt(), None),
    fourth_power=(lambda x: x * (x.pow(4).mean(-1, keepdim=True) + 0.1).rsqrt(), None),
    rotary=(lambda x, y, matrix: x * matrix.cos() + y * matrix.sin(), None),
    one_value_a_row=(lambda x, column: ln(x) * (1 + column), "along the last dimension"),
    broadcast_stream=(lambda x, scale: ln(x[:1]) * (1 + scale), "its x is broadcast"),
    one_dimension=(lambda w, b: ln(w) * (1 + b), "fewer than two"),
    float64=(lambda x, scale: ln(x.double()) * (1 + scale), "float64"),
    integer_scale=(lambda x, scale: ln(x) * (1 + scale.long()), "int64"),
    product_used=(lambda x, y, gate: (x + (update := gate * y), update), "used elsewhere"),
    factor_returned=(lambda x, scale: (ln(x) * (factor := 1 + scale), factor[0]), "lose part of its gradient"),
    factor_written=(factor_written, "setitem comes in the middle"),
    scale_overwritten=(scale_overwritten, "overwritten later"),
    transposed_in_place=(transposed_in_place, "reshaped"),
    updated_in_place=(updated_in_place, "in place"),
)
def test_left_alone(function, expected):
    """`expected` is part of the reported reason, or None for what is not even close."""
    report, launched = compare(function, inputs_of(function))
    assert launched == report.fused == []
    if expected is None:
        assert report.skipped == []
    else:
        (expression,) = report.skipped
        assert expected in expression.reason


def sum_used_first(x, y, gate, scale):
    x = x + gate * y
    return x.sin(), ln(x) * (1 + scale)


def frozen_sum(x, y, gate, scale):
    x = x.detach() + gate.detach() * y.detach()
    return x, ln(x) * (1 + scale)


def sum_written(x, y, gate, scale):
    x = x + gate * y
    x[:, 0] = 1
    return ln(x) * (1 + scale)


def sum_as_scale(x, y, gate):
    x = x + gate * y
    return ln(x) * (1 + x)


@cases(
    norm_used=(lambda x, scale: ((n := ln(x)) * (1 + scale), n), ["modulate"]),
    two_dimensions=(lambda x, scale: F.layer_norm(x, (S, H)) * (1 + scale), ["modulate"]),
    columns_sliced=(lambda x, scale: ln(x)[..., :4] * (1 + scale[..., :4]), ["modulate"]),
    columns_picked=(lambda x, scale: ln(x)[..., [0, 0, 1, 1, 2, 2, 3, 3]] * (1 + scale), ["modulate"]),
    columns_for_rows=(lambda x, scale, matrix: F.linear(ln(x).transpose(1, 2) * (1 + scale), matrix), ["modulate"]),
    bias_before_weight=(lambda x, scale, w, b: ln(x, None, b) * w * (1 + scale), ["modulate"]),
    written_between=(written_between, ["modulate"]),
    table_rescaled=(table_rescaled, ["modulate"]),
    activated_in_place=(activated_in_place, ["modulate"]),
    norm_without_grad=(norm_without_grad, ["modulate"]),
    sum_used_first=(sum_used_first, ["gated_residual", LAYER]),
    frozen_sum=(frozen_sum, ["gated_residual", LAYER]),
    sum_returned=(lambda x, y, gate, scale: (ln(z := x + gate * y) * (1 + scale), z), ["gated_residual", LAYER]),
    sum_written=(sum_written, ["gated_residual", LAYER]),
    sum_as_scale=(sum_as_scale, ["gated_residual", LAYER]),
)
def test_only_the_safe_part_is_fused(function, expected):
    assert compare(function, inputs_of(function)).launched == expected


def test_a_deliberate_rounding_stays():
    def function(x, scale):
        return ln(x).bfloat16().float() * (1 + scale)

    report, launched = compare(function, {name: value.detach() for name, value in inputs_of(function).items()})
    assert launched == ["modulate"]
    assert [expression.reason for expression in report.skipped] == ["it rounds to bfloat16 on the way"]


def test_writes_to_inputs_survive():
    def function(x, y, scale):
        y[:, :2] = (ln(x) * (1 + scale))[:, :2]
        y.mul_(2)
        return x + 1

    inputs = {name: value.detach() for name, value in inputs_of(function).items()}
    assert compare(function, inputs).launched == [LAYER]


def test_a_whole_expression_under_no_grad_is_fused_there():
    def function(x, scale):
        with torch.no_grad():
            frozen = ln(x) * (1 + scale)
        return frozen, ln(frozen) * (1 + scale)

    assert compare(function, inputs_of(function)).launched == [LAYER, LAYER]


@pytest.mark.parametrize(
    "transform",
    [
        torch.vmap,
        lambda f: torch.func.grad(lambda x: f(x).sin().sum()),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x,)),
    ],
    ids=["vmap", "grad", "jvp"],
)
def test_graphs_with_transforms_are_left_alone(transform):
    def function(x, w):
        return transform(lambda row: rms(row) * (1 + w))(x), rms(x) * (1 + w)

    report, launched = compare(function, inputs_of(function))
    assert launched == []
    assert "vmap" in report.skipped[-1].reason


def test_a_custom_backward_is_kept():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            return ln(x) * (1 + scale)

        @staticmethod
        def backward(ctx, gradient):
            return -gradient, gradient.sum(1, keepdim=True)

    def function(x, scale):
        return rms(Reversed.apply(x, scale)) * (1 + scale)

    assert compare(function, inputs_of(function)).launched == [RMS]


def test_sizes_that_depend_on_data_are_left_alone():
    def function(matrix, w):
        return ln(matrix[matrix[:, 0] > 0]) * (1 + w), ln(matrix) * (1 + w)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert compare(function, inputs_of(function)).launched == [LAYER]


def test_a_long_chain_of_products_and_sums_is_no_trouble():
    def function(x, w):
        x = ln(x)
        for _ in range(300):
            x = x * w + w
        return x

    assert compare(function, {"x": randn(S, H), "w": randn(H).tanh() / 2}).launched[0] == LAYER


def test_a_tensor_subclass_is_left_alone():
    def function(x, w):
        return ln(x) * (1 + w)

    x, w = torch.nested.nested_tensor([randn(3, H), randn(4, H)], layout=torch.jagged), randn(H)
    with fused_ops.record_fusions() as report:
        out = torch.compile(function, backend="fused_ops_eager", fullgraph=True)(x, w)
    assert torch.equal(out.values(), function(x, w).values())
    (expression,) = report.skipped
    assert "not a plain dense one" in expression.reason


def test_a_second_derivative_is_eagers():
    def second_derivative(function):
        (gradient,) = torch.autograd.grad(function(**inputs).sin().sum(), inputs["x"], create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), list(inputs.values()))

    def function(x, w):
        return ln(x) * (1 + w)

    inputs = inputs_of(function)
    compiled = torch.compile(function, backend="fused_ops_eager")
    torch.testing.assert_close(second_derivative(compiled), second_derivative(function), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", ["fused_ops_eager", without_code_generation], ids=["eager", "for_inductor"])
@pytest.mark.usefixtures("quick_kernels")
def test_a_fault_of_the_rewriter_leaves_the_graph_as_it_was(backend, monkeypatch):
    def function(x, w):
        return ln(x) * (1 + w)

    monkeypatch.setattr("fused_ops.rewrite.editing.keep_strides", lambda *_: 1 / 0)
    report, launched = compare(function, inputs_of(function), backend)
    assert launched == []
    assert ["ZeroDivisionError" in expression.reason for expression in report.skipped] == [True]


def test_one_warning_says_why_a_first_call_fused_nothing():
    def lost(x, w):
        torch._dynamo.graph_break()
        return ln(x) * (1 + w)

    def function(x, w):
        return torch.utils.checkpoint.checkpoint(lost, x.sin(), w, use_reentrant=False).cos()

    compiled, inputs = torch.compile(function, backend="fused_ops_eager"), inputs_of(function)
    with pytest.warns(UserWarning, match="fused nothing.*graph break inside a checkpointed") as caught:
        compiled(**inputs), compiled(inputs["x"][:1], inputs["w"])
    assert sum("fused nothing" in str(warning.message) for warning in caught) == 1
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="fused_ops")
        torch.compile(lambda x, w: lost(x.sin(), w), backend="fused_ops_eager")(**inputs)


def test_the_report_gives_lines_counts_and_reasons():
    def function(x, scale, shift):
        for _ in range(2):
            x = ln(x) * (1 + scale) + shift
        return ln(x) * scale + shift

    compiled, inputs = torch.compile(function, backend="fused_ops_eager"), inputs_of(function)
    with fused_ops.record_fusions() as outer, fused_ops.record_fusions() as report:
        compiled(**inputs)
    line = function.__code__.co_firstlineno
    assert str(report).splitlines() == [
        "2 fused",
        f"  2 x ada_layer_norm at {__file__}:{line + 2}",
        "1 left alone",
        f"  1 x ada_layer_norm at {__file__}:{line + 3}: the norm's factor is not written as 1 + scale",
    ]
    assert outer == report

    with fused_ops.record_fusions() as later:
        compiled(**inputs)
    torch.compiler.reset()
    compiled(**inputs)
    assert (later.fused, len(report.fused)) == ([], 2)
