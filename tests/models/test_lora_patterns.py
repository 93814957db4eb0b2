"""The spellings of adapters and coded weights that the rewriter reads, and their near misses."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from graph_support import compare, formulas, fresh_compiler, without_code_generation  # noqa: F401
from support import randn

pytestmark = [pytest.mark.usefixtures("formulas"), pytest.mark.filterwarnings("ignore:fused_ops")]
N, K, R = 12, 8, 2
TRAINED = {"x": (2, 5, K), "y": (2, 5, N), "w": (N, K), "w2": (N, K), "b": (N,), "gain": (N,), "alpha": ()}
TRAINED |= {"a": (R, K), "u": (N, R), "a2": (3, K), "u2": (N, 3), "row": (R,)}
FROZEN = {"one": (), "rows": (N, 1), "groups": (N, 2, 1), "grid": (3, 2), "short": (3, 3), "mask": (2, 1, R)}


def inputs_of(function, dtype=torch.float32):
    def value(name):
        if name in ("w8", "int8"):
            return (4 * randn(N, K)).to(torch.float8_e4m3fn if name == "w8" else torch.int8)
        shape = (TRAINED | FROZEN)[name]
        return randn(1, *shape, dtype=dtype)[0].clone().requires_grad_(name in TRAINED)

    return {name: value(name) for name in inspect.signature(function).parameters}


def low(x, a, u):
    return F.linear(F.linear(x, a), u)


def in_place(x, w, a, u):
    out = F.linear(x, w)
    out += low(x, a, u) * 0.5
    return out


def copied(x, w8):
    dense = torch.empty_like(w8, dtype=x.dtype)
    dense.copy_(w8)
    return F.linear(x, dense)


def base_is_returned_too(x, w, a, u):
    base = F.linear(x, w)
    return base + low(x, a, u), base


def q_and_k_with_dropout(x, w, w2, a, u, a2, u2):
    q = F.linear(x, w) + low(F.dropout(x, 0.5), a, u)
    return q * (F.linear(x, w2) + low(F.dropout(x, 0.5), a2, u2))


def spread(scale):
    return scale.repeat_interleave(5, 0).repeat_interleave(3, 1)[:N, :K]


ADAPTER, CODED = ["linear"], ["dequantize"]
READ = {
    "plain": (lambda x, w, b, a, u: F.linear(x, w, b) + low(x, a, u) * 0.5, ADAPTER),
    "in any order": (lambda x, w, a, u: 2 * (3 * low(x, a, u)) / 7 + F.linear(x, w), ADAPTER),
    "a factor inside": (lambda x, w, a, u: F.linear(x, w) + F.linear(F.linear(x, a) * 0.5, u), ADAPTER),
    "alpha": (lambda x, w, a, u: torch.add(F.linear(x, w), low(x, a, u), alpha=0.25), ADAPTER),
    "a trained scale": (lambda x, w, a, u, alpha: F.linear(x, w) + low(x, a, u) * alpha * 2, ADAPTER),
    "matmul": (lambda x, w, a, u: x @ w.T + (x @ a.t() @ u.transpose(0, 1)) * 0.5, ADAPTER),
    "in place": (in_place, ADAPTER),
    "two adapters": (lambda x, w, a, u, a2, u2: F.linear(x, w) + low(x, a, u) * 2 + low(x, a2, u2), ADAPTER),
    "a sum of adapters": (lambda x, w, a, u, a2, u2: F.linear(x, w) + (low(x, a, u) + low(x, a2, u2) * 3) * 2, ADAPTER),
    "dropout": (q_and_k_with_dropout, 2 * ADAPTER),
    "rank dropout": (lambda x, w, a, u, mask: F.linear(x, w) + F.linear(F.linear(x, a) * mask, u), ADAPTER),
    "a bias on down": (lambda x, w, a, row, u: F.linear(x, w) + F.linear(F.linear(x, a, row), u), ADAPTER),
    "another layer's result": (lambda x, y, a, u: y.tanh() + low(x, a, u) * 0.5, ADAPTER),
    "a base that is used": (base_is_returned_too, ADAPTER),
    "a cast": (lambda x, w8: F.linear(x, w8.to(x.dtype)), CODED),
    "a copy": (copied, CODED),
    "one scale": (lambda x, int8, one: F.linear(x, int8.to(x.dtype) * one), CODED),
    "a scale for each row": (lambda x, w8, rows, b: F.linear(x, rows * w8.to(x.dtype), b), CODED),
    "groups": (lambda x, w8, groups: F.linear(x, (w8.to(x.dtype).view(N, 2, -1) * groups).view(N, K)), CODED),
    "a grid": (
        lambda x, w8, grid: F.linear(x, (w8.to(x.dtype).view(3, 4, 2, 4) * grid[:, None, :, None]).reshape(N, K)),
        CODED,
    ),
    "short blocks": (lambda x, w8, short: F.linear(x, w8.to(x.dtype) * spread(short)), CODED),
    "both": (lambda x, w8, rows, a, u: F.linear(x, w8.to(x.dtype) * rows) + low(x, a, u), ADAPTER + CODED),
}


def fused_by(function, backend="fused_ops_eager", dtype=torch.float32):
    report = compare(function, inputs_of(function, dtype), backend, precision=dtype).report
    return [one.operator for one in report.fused if one.operator in ADAPTER + CODED], report


@pytest.mark.parametrize(("function", "expected"), READ.values(), ids=READ.keys())
def test_read(function, expected):
    assert fused_by(function)[0] == expected


@pytest.mark.parametrize("name", ["plain", "a trained scale", "another layer's result", "groups", "both"])
def test_read_for_inductor(name):
    function, expected = READ[name]
    assert fused_by(function, without_code_generation)[0] == expected


def test_casts_around_a_sum_in_bfloat16():
    def function(x, w, a, u):
        return (F.linear(x, w).float() + low(x, a, u).float() * 0.5).to(x.dtype)

    assert fused_by(function, dtype=torch.bfloat16)[0] == ADAPTER


def overwritten(x, w, a, u):
    own = x.sin()
    base = F.linear(own, w.detach())
    own.mul_(2)
    return base + low(own, a, u)


def cast_is_overwritten(x, w, a, u):
    wide = x.bfloat16().float()
    wide[:, 0] = 0
    return F.linear(wide, w) + low(wide, a, u)


def cast_has_no_gradient(x, w, a, u):
    narrow = x.bfloat16()
    with torch.no_grad():
        wide = narrow.float()
    return F.linear(wide, w) + low(wide, a, u) + x.sum()


def summed_under_autocast(x, w, a, u, alpha):
    base, term = F.linear(x, w), low(x, a, u) * alpha
    with torch.autocast(x.device.type, torch.bfloat16):
        return base + term


NEAR_MISSES = {
    "x's cast is overwritten": (cast_is_overwritten, "overwritten"),
    "x's cast has no gradient": (cast_has_no_gradient, "overwritten"),
    "autocast starts before the sum": (summed_under_autocast, "autocast"),
    "DoRA": (lambda x, w, a, u, gain: F.linear(x, w) + gain * low(x, a, u), "as in DoRA"),
    "a bias on up": (lambda x, w, a, u, b: F.linear(x, w) + F.linear(F.linear(x, a), u, b), "has a bias"),
    "a term that is used": (lambda x, w, a, u: (F.linear(x, w) + (term := low(x, a, u)), term), None),
    "x is overwritten": (overwritten, "overwritten"),
    "a difference": (lambda x, w, a, u: F.linear(x, w) - low(x, a, u), None),
    "a broadcast term": (lambda x, w, a, u: F.linear(x, w) + low(x[:1], a, u), "used elsewhere"),
    "a trained scale of the weight": (lambda x, w8, alpha: F.linear(x, w8.float() * alpha), None),
    "scales that take turns": (lambda x, w8, grid: F.linear(x, (w8.float().view(N, 4, 2) * grid[0]).view(N, K)), None),
    "a weight that is reshaped": (lambda y, w8: F.linear(y, w8.float().view(K, N)), None),
    "a zero point": (lambda x, int8, rows: F.linear(x, (int8.float() - 1) * rows), None),
    "a rounding on the way": (lambda x, w8, rows: F.linear(x, (w8.bfloat16() * rows.bfloat16()).float()), None),
}


@pytest.mark.parametrize(("function", "reason"), NEAR_MISSES.values(), ids=NEAR_MISSES.keys())
def test_left_alone(function, reason):
    fused, report = fused_by(function)
    assert fused == []
    assert [reason in one.reason for one in report.skipped if one.operator == "linear"] == [True] * bool(reason)


def test_float32_adapters_are_not_narrowed_without_autocast():
    def function(x, w, a, u):
        return (F.linear(x.bfloat16(), w.bfloat16()) + low(x, a, u)).bfloat16()

    fused, report = fused_by(function)
    assert (fused, ["another dtype" in one.reason for one in report.skipped if one.operator == "linear"]) == (
        [],
        [True],
    )


def test_casts_and_reshapes_stay_where_moving_them_would_show():
    def function(x, w):
        narrow, pairs = x.bfloat16(), x.detach().view(2, 5, K // 2, 2).sin()
        with torch.no_grad():
            wide = narrow.float()
        with torch.autocast(x.device.type, torch.bfloat16):
            product = F.linear(wide, w)
        flat = pairs.view(2, -1)
        pairs.mul_(2)
        return product, flat.bfloat16(), pairs[:1, :1].squeeze()

    x, w = inputs_of(function).values()
    got = torch.compile(function, backend="fused_ops_eager")(x, w.detach())
    torch.testing.assert_close(got, function(x, w.detach()), rtol=0, atol=0)
    assert not got[0].requires_grad
