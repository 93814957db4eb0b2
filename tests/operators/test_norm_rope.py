import pytest
import torch
from fused_ops_autotune.cases.norm_rope import FAMILY
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, FLOATS, Guarded, assert_within_rounding, compare, exact, observed, randn, strided

import fused_ops
from fused_ops import norm_rope


def tables(*shape, dtype=torch.float32):
    """Neighbours differ, and cos and sin are unrelated, so that a wrong entry shows."""
    return {"cos": randn(*shape, dtype=dtype), "sin": randn(*shape, dtype=dtype)}


def two(*shapes, dtype=torch.float32):
    return tuple(randn(*shape, dtype=dtype) for shape in shapes)


def complex_table(*shape):
    table = torch.view_as_complex(randn(*shape, 2))
    return {"cos": table.real, "sin": table.imag}


MODELS = {
    "sd3.5": lambda: {"x": two((2, 5, 3, 64), (2, 2, 3, 64)), "weight": two((64,), (64,))},
    "z-image": lambda: {"x": randn(2, 5, 3, 64), "weight": randn(64), **complex_table(2, 5, 1, 32)},
    "wan": lambda: {
        "x": randn(1, 5, 3, 64),
        "weight": randn(192),
        "cos": randn(1, 5, 1, 64)[..., 0::2],
        "sin": randn(1, 5, 1, 64)[..., 1::2],
    },
    "hunyuan-video": lambda: {"x": two((1, 5, 3, 64), (1, 2, 3, 64)), "weight": two((64,), (64,)), **tables(5, 64)},
    "ltx": lambda: {"x": randn(2, 5, 4, 32), "weight": randn(128), **tables(2, 5, 4, 32)},
    "ltx-2": lambda: {
        "x": randn(2, 5, 4, 32),
        "weight": randn(128),
        "interleaved": False,
        **{name: table.transpose(1, 2) for name, table in tables(2, 4, 5, 16).items()},
    },
    "cogvideox": lambda: {
        "x": randn(2, 3, 7, 64).transpose(1, 2),
        "weight": randn(64),
        "bias": randn(64),
        "norm": "layer",
        "start": 2,
        **tables(5, 64),
    },
    "ernie-image": lambda: {"x": randn(1, 5, 3, 96), "interleaved": False, **tables(5, 96, dtype=torch.bfloat16)},
    "flux2": lambda: {"x": randn(1, 5, 9, 3, 64)[:, :, 1], "weight": randn(64), **tables(5, 64)},
    "one key head": lambda: {"x": randn(2, 1, 1, 64), **complex_table(2, 1, 1, 32), "interleaved": False},
}


@pytest.mark.emulated
@pytest.mark.parametrize("model", MODELS)
def test_each_models_form_costs_no_copy(every_backend, model):
    with observed() as seen:
        compare("norm_rope", **(given := MODELS[model]()))
    addresses = {pointer.data_ptr() for _, pointers in seen[:1] for pointer in pointers if pointer is not None}
    assert not seen or addresses >= {one.data_ptr() for one in given.values() if torch.is_tensor(one)}


@pytest.mark.emulated
@pytest.mark.parametrize("entries", [10, 20])
@pytest.mark.parametrize("interleaved", [True, False])
def test_partial_rotation_never_reads_past_the_table(interleaved, entries):
    guarded = Guarded()
    cos, sin = (guarded.make((4, entries), torch.float32, padding=3) for _ in range(2))
    x, weight = guarded.make((2, 7, 3, 80), torch.float32, padding=8), randn(80)
    compare("norm_rope", x=x, cos=cos, sin=sin, weight=weight, interleaved=interleaved, rotary_dim=20, start=2)
    guarded.check()


@pytest.mark.emulated
@pytest.mark.parametrize(("interleaved", "partner"), [(True, 3), (False, 6)])
def test_the_partner_of_a_one_hot_head(every_backend, interleaved, partner):
    x, cos = torch.eye(8, device=DEVICE)[2].reshape(1, 1, 1, 8), torch.zeros(1, 4, device=DEVICE)
    out = norm_rope(x, cos, cos + 1, norm=None, interleaved=interleaved)
    assert out.flatten().tolist() == torch.eye(8)[partner].tolist()


@pytest.mark.emulated
@pytest.mark.parametrize("interleaved", [True, False])
def test_what_does_not_turn_is_not_touched_by_its_partner(every_backend, interleaved):
    x = randn(1, 3, 2, 16)
    x[:, 0, :, ::5], x[:, :, :, 9::3] = float("inf"), float("nan")
    out = norm_rope(x, **tables(2, 8), norm=None, interleaved=interleaved, rotary_dim=8, start=1)
    torch.testing.assert_close([out[:, 0], out[..., 8:]], [x[:, 0], x[..., 8:]], rtol=0, atol=0, equal_nan=True)
    assert out[:, 1:, :, :8].isfinite().all()


def test_the_weights_size_gives_the_norms_extent(every_backend):
    x = torch.ones(1, 1, 2, 8, device=DEVICE)
    x[:, :, 1] = 100
    each, across = (norm_rope(x, weight=torch.ones(size, device=DEVICE))[0, 0, :, 0] for size in (8, 16))
    assert (each[1] / each[0]).item() == pytest.approx(1)
    assert (across[1] / across[0]).item() == pytest.approx(100)


@pytest.mark.emulated
@pytest.mark.parametrize("norm", ["rms", "layer"])
@pytest.mark.parametrize("size", [48, 5 * 48])
def test_heads_that_take_several_tiles(norm, size):
    bias = two((size,), (size,)) if norm == "layer" else None
    x, weight = tuple(one + 3 for one in two((2, 3, 5, 48), (2, 6, 5, 48))), two((size,), (size,))
    with fused_ops.use_config("norm_rope_forward", block_heads=2):
        with fused_ops.use_config("norm_rope_backward", block_heads=2, rows_per_program=2):
            compare("norm_rope", x=x, weight=weight, bias=bias, norm=norm, interleaved=False, **tables(9, 48))


@pytest.mark.emulated
@pytest.mark.parametrize("wanted", range(6))
def test_each_gradient_alone(wanted):
    x, weight, bias = two((2, 3, 3, 32), (2, 4, 3, 32)), two((32,), (32,)), two((32,), (32,))
    frozen = [one for index, one in enumerate((*x, *weight, *bias)) if index != wanted]
    with fused_ops.record_launches() as launches:
        compare("norm_rope", frozen, x=x, weight=weight, bias=bias, norm="layer", **tables(7, 16))
    assert len(launches) == (2 if wanted < 2 else 3)


@pytest.mark.parametrize("lengths", [(0, 3), (3, 0), (0, 0)])
def test_empty_streams_and_tables(every_backend, lengths):
    x = two(*[(2, length, 3, 8) for length in lengths])
    compare("norm_rope", x=x, weight=two((8,), (8,)), assertion=assert_within_rounding, **tables(0, 8))


@pytest.mark.integration
@settings(max_examples=25)
@given(st.data())
def test_any_strides_dtypes_and_options(data):
    guarded, dtypes = Guarded(), st.sampled_from(FLOATS)
    batch, seq, heads, width = (data.draw(st.sampled_from(sizes)) for sizes in ([1, 2], [1, 5], [1, 3], [2, 6, 40]))
    rotary, norm = data.draw(st.sampled_from([2, width])), data.draw(st.sampled_from(["rms", "layer", None]))
    table = (
        *(data.draw(st.sampled_from(sizes)) for sizes in ([1, batch], [1, seq], [1, heads], [rotary // 2, rotary])),
    )
    table_dtypes = st.sampled_from([*FLOATS, torch.float64]) if DEVICE.type != "npu" else dtypes
    operands = {name: strided(data, guarded, table, data.draw(table_dtypes)) for name in ("cos", "sin")}
    operands["x"] = strided(data, guarded, (batch, seq, heads, width), data.draw(dtypes))
    size = data.draw(st.sampled_from([width, heads * width]))
    for name in {"rms": ["weight"], "layer": ["weight", "bias"], None: []}[norm]:
        operands[name] = strided(data, guarded, (size,), data.draw(dtypes))
    options = {"norm": norm, "interleaved": data.draw(st.booleans()), "rotary_dim": rotary, "start": seq - table[1]}
    compare("norm_rope", assertion=assert_within_rounding, eps=0.1, **operands, **options)
    guarded.check()


def test_an_expanded_gradient_and_an_unchanged_input():
    x, cos = randn(2, 5, 3, 16).requires_grad_(), randn(5, 8)
    before, wide = x.detach().clone(), exact(x).requires_grad_()
    norm_rope(x, cos, cos).sum().backward()
    FAMILY.oracles["norm_rope"].function(wide, exact(cos), exact(cos)).sum().backward()
    assert torch.equal(x, before)
    assert_within_rounding(x.grad, wide.grad, 1e-5)


def test_the_same_input_gives_the_same_bits():
    x, weight = randn(2, 300, 6, 64).requires_grad_(), randn(64).requires_grad_()
    seed, table = randn(2, 300, 6, 64), tables(300, 32)
    first, second = (torch.autograd.grad(norm_rope(x, weight=weight, **table), (x, weight), seed) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_backward_saves_only_its_inputs_and_the_statistics():
    x, saved = randn(2, 5, 3, 16).requires_grad_(), []
    table, weight = tables(5, 8), randn(16)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        norm_rope(x, weight=weight, **table)
    inputs = {one.data_ptr() for one in (x, weight, *table.values())}
    assert [one.numel() for one in saved if one.data_ptr() not in inputs] == [2 * 5 * 3]


X = torch.ones(2, 5, 3, 8, device=DEVICE)


def ones(*shape, **options):
    return torch.ones(shape, device=DEVICE, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[0]}, r"x has shape \[5, 3, 8\]"),
        ({"x": None}, "x is None"),
        ({"x": X.int()}, "x has dtype int32"),
        ({"x": ones(1, 5, 1, 4096)}, "D at most 2048"),
        ({"x": (X, X, X)}, "x has 3 items"),
        ({"x": (X, X[:, :, :2])}, r"x\[1\] has shape"),
        ({"x": (X, X.half())}, r"x\[1\] has dtype"),
        ({"x": (X, X), "weight": ones(8)}, "weight is not given for each stream"),
        ({"weight": (ones(8), ones(8))}, "weight is not given for each stream"),
        ({"x": (X, X), "weight": (ones(8), ones(24))}, r"weight\[1\] has shape"),
        ({"weight": ones(3, 8)}, r"expected \[8\] or \[24\]"),
        ({"weight": ones(8), "norm": None}, "a weight was given"),
        ({"bias": ones(8)}, "a bias was given"),
        ({"weight": torch.ones(8, device="meta")}, "weight is on meta"),
        ({"norm": "group"}, "norm is 'group'"),
        ({"sin": None}, "only one of cos and sin"),
        ({"sin": ones(5, 8)}, "sin has shape"),
        ({"cos": ones(5, 3), "sin": ones(5, 3)}, "where W is 8 or 4"),
        ({"cos": ones(3, 5, 1, 4), "sin": ones(3, 5, 1, 4)}, "cos has shape"),
        ({"cos": ones(5, 4, dtype=torch.complex64)}, "cos has dtype complex64"),
        ({"cos": ones(5, 4, requires_grad=True)}, "cos requires grad"),
        ({"rotary_dim": 3}, "even rotary_dim"),
        ({"rotary_dim": 0}, "even rotary_dim"),
        ({"rotary_dim": 10}, "even rotary_dim"),
        ({"start": 1}, "tokens 1 to 6"),
        ({"start": -1}, "tokens -1 to 4"),
        ({"start": 0.0}, "start is 0.0"),
        ({"eps": -1.0}, "eps is -1.0"),
    ],
)
def test_bad_arguments(changes, message):
    with fused_ops.record_launches() as launches, pytest.raises(fused_ops.ArgumentError, match=message):
        norm_rope(**{"x": X, "cos": ones(5, 4), "sin": ones(5, 4)} | changes)
    assert launches == []


def test_a_rotation_alone_does_not_keep_x_for_backward():
    x, cos, sin = randn(2, 5, 3, 8).requires_grad_(), randn(5, 8), randn(5, 8)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        fused_ops.norm_rope(x, cos, sin, norm=None)
    assert max(tensor.untyped_storage().nbytes() for tensor in saved) == cos.nbytes
