import pytest
import torch
from support import DEVICE, Guarded, adamw_oracle, assert_accurate, assert_near, exact, randn, tensor

import fused_ops
from fused_ops import ArgumentError, aclnn


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


@pytest.mark.emulated
def test_ada_layer_norm_example():
    out, mean, rstd = aclnn.ada_layer_norm_v2(ones(2, 4, 8), ones(2, 8), ones(2, 8), ones(8), ones(8), 1e-5)
    assert torch.equal(out, 3 * ones(2, 4, 8))
    assert torch.equal(mean, ones(2, 4, 1))
    assert_near(rstd, ones(2, 4, 1) * 1e-5**-0.5)


@pytest.mark.emulated
def test_modulate_example():
    x, scale, shift = (tensor(values).view(2, 1, 1) for values in ([10, 20], [20, 30], [30, 40]))
    assert aclnn.modulate(x, scale, shift).flatten().tolist() == [240, 660]


@pytest.mark.emulated
def test_foreach_example():
    x1 = [tensor([[1, 2, 3], [4, 5, 6]]), tensor([[7, 8, 9]])]
    x2 = [tensor([[4, 3, 8], [9, 3, 5]]), tensor([[5, 6, 7]])]
    first, second = aclnn.foreach_addcmul_scalar_list(x1, x2, x1, tensor([1.2, 2.2]))
    assert_near(first, [[5.8, 9.2, 31.8], [47.2, 23, 42]])
    assert_near(second, [[84, 113.6, 147.6]])


@pytest.mark.emulated
def test_adamw_example():
    var, m, v, maximum, grad = (tensor([[0, 1], [2, 3]]) for _ in range(5))
    oracle, state = adamw_oracle(var, grad, m, v, 1, maximum, lr=1e-3, maximize=True)
    aclnn.apply_adam_w_v2(var, m, v, maximum, grad, step := tensor([1]), 1e-3, 0.9, 0.999, 1e-2, 1e-8, True, True)
    assert_accurate(var, oracle)
    assert_near(m, [[0, 0.8], [1.6, 2.4]])
    assert_near(v, [[0, 1], [2.002, 3.006]])
    assert_accurate(maximum, state["max_exp_avg_sq"])
    assert step.item() == 1


def test_maximum_is_untouched_without_amsgrad_and_ranges_are_not_checked():
    var, maximum = ones(3), ones(3) * 0
    aclnn.apply_adam_w_v2(
        var, ones(3) * 0, ones(3) * 0, maximum, ones(3), tensor([1]), -0.5, 0.9, 0.99, 0, 0, False, False
    )
    assert_near(var, [1.5] * 3)
    assert not maximum.any()


@pytest.mark.parametrize("layout", [{}, {"order": (2, 0, 1)}, {"step": 2, "padding": 3}], ids=str)
def test_out_tensors_of_any_layout(layout):
    guarded, x, scale = Guarded(), randn(2, 5, 16), randn(2, 16)
    outs = [guarded.make((2, 5, width), torch.float32, **layout) for width in (16, 1, 1, 16)]
    results = aclnn.ada_layer_norm_v2(x, scale, scale, out=outs[0], mean_out=outs[1], rstd_out=outs[2])
    for result, out, expected in zip(
        results, outs, fused_ops.ada_layer_norm(x, scale, scale, return_stats=True), strict=False
    ):
        assert result is out
        assert torch.equal(out, expected)
    assert aclnn.modulate(x, scale, out=outs[3]) is outs[3]
    assert_accurate(outs[3], exact(x) * (1 + exact(scale)[:, None]))
    guarded.check()


@pytest.mark.emulated
def test_out_may_be_x():
    x = ones(2, 3, 4)
    aclnn.modulate(x, ones(2, 4), out=x)
    assert x.eq(2).all()


@pytest.mark.emulated
@pytest.mark.parametrize("transposed", [False, True])
def test_larger_out_keeps_its_rest(transposed):
    out = (ones(2, 3).t() if transposed else ones(3, 2)) * 9
    x = [tensor([1, 2, 3])]
    aclnn.foreach_addcmul_scalar_list(x, x, x, tensor([1]), out=[out])
    assert out.tolist() == [[2, 6], [12, 9], [9, 9]]


def _adam(**changes):
    arguments = {name: ones(2, 2) for name in ("var", "m", "v", "max_grad_norm", "grad")} | {"step": tensor([1])}
    options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0, "eps": 0, "amsgrad": True, "maximize": False}
    aclnn.apply_adam_w_v2(**arguments | options | changes)


def _norm(**changes):
    aclnn.ada_layer_norm_v2(**{"x": ones(2, 3, 4), "scale": ones(2, 4), "shift": ones(2, 1, 4)} | changes)


def _modulate(**changes):
    aclnn.modulate(**{"x": ones(2, 3, 4), "scale": ones(2, 4), "shift": ones(2, 1, 4)} | changes)


def _foreach(**changes):
    lists = {name: [ones(2), ones(3)] for name in ("x1", "x2", "x3", "out")}
    aclnn.foreach_addcmul_scalar_list(**lists | {"scalars": ones(2)} | changes)


def half(*shape):
    return ones(*shape, dtype=torch.float16)


def integers(*shape):
    return ones(*shape, dtype=torch.int64)


SHARED = ones(2, 3, 8)
ERRORS = [
    *[(_adam, {name: None}, 161001) for name in ("var", "m", "v", "max_grad_norm", "grad", "step")],
    *[(_adam, {name: half(2, 2)}, 161002) for name in ("m", "v", "max_grad_norm", "grad")],
    *[(_adam, {name: ones(4)}, 161002) for name in ("m", "v", "max_grad_norm", "grad", "step")],
    (_adam, {"var": integers(2, 2)}, 161002),
    (_adam, {"var": torch.ones(2, 2).to_sparse()}, 161002),
    (_adam, {"step": half(1)}, 161002),
    (_adam, {"step": torch.tensor([0])}, 161002),
    *[(_adam, {n: ones(*s) for n in ("var", "m", "v", "max_grad_norm", "grad")}, 161002) for s in [(), [1] * 9]],
    *[(_norm, {name: None}, 161001) for name in ("x", "scale", "shift")],
    *[(_norm, {name: half(2, 4)}, 161002) for name in ("scale", "shift")],
    *[(_norm, {"scale": ones(*shape)}, 161002) for shape in [(4,), (1, 4), (2, 3, 4), (1, 1, 4)]],
    *[(_norm, {name: value}, 161002) for name in ("weight", "bias") for value in (half(4), integers(4), ones(1, 4))],
    *[(_norm, {name: value}, 161002) for name in ("mean_out", "rstd_out") for value in (half(2, 3, 1), ones(2, 3))],
    *[(_norm, {"out": value}, 161002) for value in (half(2, 3, 4), ones(2, 4, 3), ones(4).expand(2, 3, 4))],
    *[(_norm, {"x": value}, 161002) for value in (integers(2, 3, 4), ones(4), ones(2, 0, 4), ones(*[1] * 8, 4))],
    (_norm, {"x": half(2, 3, 4), "scale": half(2, 4), "shift": half(2, 4), "weight": half(4), "bias": ones(4)}, 161002),
    (_norm, {"mean_out": SHARED[..., :1], "rstd_out": SHARED[..., :1]}, 161002),
    (_norm, {"x": SHARED[..., :4], "out": SHARED[..., 2:6]}, 161002),
    (_modulate, {"x": None}, 161001),
    *[(_modulate, {"x": value}, 161002) for value in (integers(2, 3, 4), ones(2, 4), ones(2, 0, 4))],
    *[
        (_modulate, {name: value}, 161002)
        for name in ("scale", "shift")
        for value in (half(2, 4), ones(4), ones(2, 3, 4))
    ],
    *[(_modulate, {"out": value}, 161002) for value in (half(2, 3, 4), ones(6, 4))],
    *[(_foreach, {name: None}, 161001) for name in ("x1", "x2", "x3", "scalars")],
    *[(_foreach, {name: [integers(2), integers(3)]}, 161002) for name in ("x1", "x2", "x3", "out")],
    *[(_foreach, {name: [half(2), half(3)]}, 161002) for name in ("x1", "x2", "x3", "out")],
    *[(_foreach, {"scalars": value}, 161002) for value in (half(2), integers(2), [1.0, 1.0])],
    *[(_foreach, {name: [ones(2), half(3)]}, 561002) for name in ("x1", "x2", "x3", "out")],
    *[(_foreach, {name: value}, 561002) for name in ("x2", "x3", "out") for value in ([ones(2)], [ones(2), ones(2)])],
    (_foreach, {name: [ones(2), ones(*[1] * 9)] for name in ("x1", "x2", "x3")}, 561002),
    (_foreach, {"out": [ones(2), ones(*[1] * 8, 3)]}, 561002),
    (_foreach, {"scalars": ones(3)}, 561002),
    (_foreach, {"out": [SHARED[0, 0], SHARED[0, 0]]}, 161002),
    (_foreach, {"out": [SHARED[:, :, 0].t(), SHARED[0, 0]]}, 161002),
]


@pytest.mark.parametrize(("call", "changes", "code"), ERRORS)
def test_error_tables(call, changes, code):
    with fused_ops.record_launches() as launches, pytest.raises(ArgumentError) as raised:
        call(**changes)
    assert raised.value.code == code
    assert not launches


@pytest.mark.parametrize("call", [_adam, _norm, _modulate, _foreach])
def test_the_unchanged_calls_are_accepted(call):
    with fused_ops.record_launches() as launches:
        call()
    assert len(launches) == 1
