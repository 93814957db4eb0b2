"""The Q/K norms, rotations and gated activations that the compile backends recognise, and their near misses."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from graph_support import compare, formulas, fresh_compiler, quick_kernels, without_code_generation  # noqa: F401
from rotary_spellings import as_complex, assigned, by_matrices, chunked, flipped, partly, rotated_half, unbound
from support import randn
from torch.utils.checkpoint import checkpoint

from fused_ops.rewrite import rewriting

# All equal, so that an operand matched against the wrong dimension still fits, and gives wrong values.
B = S = N = D = 8
WIDE = 2304
TRAINED = {
    **dict.fromkeys(("q", "k", "text"), (B, S, N, D)),
    **dict.fromkeys(("w", "b", "w2"), (D,)),
    **{"x": (B, S, N * D), "across": (N * D,), "wide": (2, S, WIDE), "wide_w": (WIDE,), "learned": (S, 1, D)},
}
# Their entries are all different, so that reading the wrong ones shows.
TABLES = {
    **dict.fromkeys(("cos", "sin", "cos2", "sin2"), (S, 1, D)),
    **{"both": (2, 2 * S, 1, D), "per_head": (2, B, S, N, D), "wide_table": (2, S, WIDE)},
    **{"matrices": (B, S, 1, D // 2, 2, 2), "turns": (S, 1, D // 2, 2), "turns2": (S, 1, D // 2, 2)},
}


def inputs_of(function, dtype=torch.float32):
    inputs = {}
    for name in inspect.signature(function).parameters:
        if name in TRAINED:
            inputs[name] = randn(*TRAINED[name], dtype=dtype).requires_grad_()
        else:
            inputs[name] = torch.view_as_complex(randn(*TABLES[name])) if "turns" in name else randn(*TABLES[name])
    return inputs


def cases(**by_name):
    return pytest.mark.parametrize(("function", "expected"), by_name.values(), ids=list(by_name))


@pytest.fixture
def fused(monkeypatch):
    """Fills with what each replaced expression held."""
    described, replace_matches = [], rewriting.replace_matches

    def note(graph, matches, as_op):
        for match in matches:
            if match.operator.name == "norm_rope":
                parts = {"norm": match.norm, "join": len(match.streams) > 1, "turn": match.rotations}
                described.append("+".join(name for name, is_in in parts.items() if is_in))
            else:
                is_packed = match.operator.name == "gated_activation" and match.up is None
                described.append("packed" if is_packed else match.operator.name)
        replace_matches(graph, matches, as_op)

    monkeypatch.setattr(rewriting, "replace_matches", note)
    return described


def rms(x, w=None, eps=0.1):
    return F.rms_norm(x, x.shape[-1:], w, eps)


def written(x, w):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.1)).to(x.dtype) * w


def heads_first(x):
    return x.transpose(1, 2)


def q_and_k_assigned(q, k, w, w2, cos, sin):
    q, k = rms(q, w), rms(k, w2)
    return assigned(q, cos, sin), assigned(k, cos, sin)


def first_tokens(q, w, cos, sin):
    q = rms(q, w)
    return torch.cat([unbound(q[:, :-3], cos[:-3], sin[:-3]), q[:, -3:]], 1)


def last_tokens_split(q, w, cos, sin):
    still, turning = rms(q, w).split([3, S - 3], dim=1)
    return torch.cat([still, unbound(turning, cos[3:], sin[3:])], 1)


def last_tokens_in_place(q, w, b, cos, sin):
    q = F.layer_norm(heads_first(q), (D,), w, b)
    q[:, :, 3:] = unbound(q[:, :, 3:], cos[3:, 0], sin[3:, 0])
    return q


def one_sample(q, w, turns):
    pairs = torch.view_as_complex(rms(q, w)[0].double().reshape(S, N, -1, 2))
    return torch.view_as_real(pairs * turns).flatten(2).float()


def whole_row(wide, wide_w, wide_table):
    x = rms(wide, wide_w)
    even, odd = x.unflatten(2, (-1, 2)).unbind(-1)
    return x * wide_table[0] + torch.stack([-odd, even], -1).flatten(2) * wide_table[1]


def attended(q, k, w, cos, sin):
    q, k = (rotated_half(written(heads_first(one).contiguous(), w), cos[:, 0], sin[:, 0]) for one in (q, k))
    out = F.scaled_dot_product_attention(q, k, k)
    return out.view(B * N, S, D) if out.is_cpu else out  # only a CPU's attention keeps the layout of q


NORM_TURN, ALL_THREE = ["norm+turn"], ["norm+join+turn"]
RECOGNISED = {
    "unbind_and_stack": (lambda q, w, cos, sin: unbound(rms(q, w), cos, sin), NORM_TURN),
    "rotate_half": (lambda q, w, cos, sin: rotated_half(written(q, w), cos, sin), NORM_TURN),
    "half_tables": (lambda q, w, cos, sin: chunked(rms(q, w), cos[..., 4:], sin[..., ::2]), NORM_TURN),
    "complex": (lambda q, w, turns: as_complex(written(q, w), turns), NORM_TURN),
    "complex128": (lambda q, turns: as_complex(rms(q), turns.to(torch.complex128), torch.float64), NORM_TURN),
    "matrices": (lambda q, w, matrices: by_matrices(rms(q, w), matrices), NORM_TURN),
    "strided_assignment": (q_and_k_assigned, 2 * NORM_TURN),
    "flip": (lambda q, cos, sin: flipped(rms(q), cos, sin), NORM_TURN),
    "partial_dimension": (lambda q, w, cos, sin: partly(rms(q, w), cos[..., :6], sin[..., :6]), NORM_TURN),
    "first_tokens": (first_tokens, NORM_TURN),
    "last_tokens": (last_tokens_split, NORM_TURN),
    "last_tokens_in_place": (last_tokens_in_place, NORM_TURN),
    "heads_first": (lambda q, w, cos, sin: unbound(rms(heads_first(q), w), cos[:, 0], sin[:, 0]), NORM_TURN),
    "per_head": (lambda q, w, per_head: unbound(heads_first(rms(q, w)), *per_head), NORM_TURN),
    "across": (lambda x, across, cos, sin: unbound(rms(x, across).view(B, S, N, D), cos, sin), NORM_TURN),
    "across_heads_first": (
        lambda x, across, cos, sin: unbound(heads_first(rms(x, across).unflatten(2, (N, D))), cos[:, 0], sin[:, 0]),
        NORM_TURN,
    ),
    "one_sample": (one_sample, NORM_TURN),
    "whole_row": (whole_row, NORM_TURN),
    "attended": (attended, 2 * NORM_TURN),
    "join_then_turn": (
        lambda q, text, w, w2, both: unbound(torch.cat([rms(text, w2), rms(q, w)], 1), *both),
        ALL_THREE,
    ),
    "turn_then_join": (
        lambda q, text, turns, turns2: torch.cat([as_complex(rms(text), turns2), as_complex(rms(q), turns)], dim=1),
        ALL_THREE,
    ),
    "first_stream_turns": (lambda q, text, cos, sin: torch.cat([unbound(rms(q), cos, sin), rms(text)], 1), ALL_THREE),
    "last_stream_turns": (lambda q, text, cos, sin: torch.cat([rms(text), unbound(rms(q), cos, sin)], 1), ALL_THREE),
    "join": (lambda q, text, w: torch.cat([written(heads_first(one), w) for one in (q, text)], 2), ["norm+join"]),
    "no_norm": (lambda q, cos, sin: unbound(q, cos, sin), ["turn"]),
    "written_norm": (lambda q, w: written(heads_first(q), w), ["norm"]),
    "swiglu": (lambda q, k: F.silu(q) * k, ["gated_activation"]),
    "written_silu": (lambda q, k: k * (q * q.sigmoid()), ["gated_activation"]),
    "wide_silu": (lambda q, k: F.silu(q.float()).to(q.dtype) * k, ["gated_activation"]),
    "geglu": (lambda x: (halves := x.chunk(2, -1))[0] * F.gelu(halves[1]), ["packed"]),
    "sliced_tanh_geglu": (lambda x: F.gelu(x[..., :32], approximate="tanh") * x[..., 32:], ["packed"]),
}


@pytest.mark.usefixtures("formulas")
@cases(**RECOGNISED)
def test_recognised(function, expected, fused):
    report, launched = compare(function, inputs_of(function))
    assert fused == expected
    assert len(launched) == len(expected)
    assert report.skipped == []


SOME = ("unbind_and_stack", "complex", "matrices", "strided_assignment", "last_tokens_in_place", "turn_then_join")


@cases(**{name: RECOGNISED[name] for name in (*SOME, "whole_row", "wide_silu")})
def test_in_bfloat16_on_the_kernels(function, expected, fused):
    compare(function, inputs_of(function, torch.bfloat16), precision=torch.bfloat16)
    assert fused == expected


@pytest.mark.usefixtures("quick_kernels")
@cases(**{name: RECOGNISED[name] for name in (*SOME, "attended", "last_stream_turns")})
def test_for_inductor(function, expected, fused):
    compare(function, inputs_of(function), backend=without_code_generation)
    assert fused == expected


@pytest.mark.usefixtures("quick_kernels")
@cases(**{name: RECOGNISED[name] for name in ("join", "no_norm", "written_norm", "swiglu")})
def test_inductor_keeps_what_it_can_fuse_itself(function, expected, fused):
    assert compare(function, inputs_of(function), backend=without_code_generation).launched == fused == []


def norm_used(q, w, cos, sin):
    q = rms(q, w)
    return unbound(q, cos, sin), q


def other_tokens_kept(q, cos, sin):
    q = rms(q)
    return torch.cat([unbound(q[:, :5], cos[:5], sin[:5]), q[:, 4:7]], 1)


def parts_swapped(q, cos, sin):
    q = rms(q)
    return torch.cat([q[:, 5:], unbound(q[:, :5], cos[:5], sin[:5])], 1)


def assigned_elsewhere(q, cos, sin):
    q = rms(q).detach()
    q[:, 4:] = unbound(q[:, :4], cos[:4], sin[:4])
    return q


def read_before_the_assignment(q, cos, sin):
    q = rms(q.detach())
    before = q.sum()
    q[:, 3:] = unbound(q[:, 3:], cos[3:], sin[3:])
    return q, before


def input_assigned(q, cos, sin):
    q = q.detach()
    q[:, 3:] = unbound(q[:, 3:], cos[3:], sin[3:])
    return q + 1


def written_between(q, cos, sin):
    q = q.detach().clone()
    normed = rms(q)
    q[..., 0] = 5
    return unbound(normed, cos, sin), q


APART = ["norm", "norm", "turn"]


@pytest.mark.usefixtures("formulas")
@cases(
    norm_used=(norm_used, ["norm", "turn"]),
    # These are no two parts of one tensor, in order. They are two streams.
    other_tokens_kept=(other_tokens_kept, ALL_THREE),
    parts_swapped=(parts_swapped, ALL_THREE),
    assigned_elsewhere=(assigned_elsewhere, ["norm", "turn"]),
    read_before_the_assignment=(read_before_the_assignment, ["norm", "turn"]),
    input_assigned=(input_assigned, ["turn"]),
    written_between=(written_between, ["norm", "turn"]),
    across_with_no_weight=(lambda x, cos, sin: unbound(rms(x).view(B, S, N, D), cos, sin), ["ada_rms_norm", "turn"]),
    weight_for_each_head=(lambda q, k, cos, sin: unbound(rms(q) * k[0, 0], cos, sin), ["norm", "turn"]),
    other_eps=(lambda q, text, both: unbound(torch.cat([rms(text, eps=1.0), rms(q)], 1), *both), APART),
    one_weight=(lambda q, text, w, both: unbound(torch.cat([rms(text, w), rms(q)], 1), *both), APART),
    joined_heads=(
        lambda q, text, cos, sin: unbound(torch.cat([rms(text), rms(q)], 2), cos, sin),
        ["norm+join", "turn"],
    ),
    other_pairings=(
        lambda q, text, cos, sin: torch.cat([unbound(rms(q), cos, sin), rotated_half(rms(text), cos, sin)], 1),
        2 * NORM_TURN,
    ),
    overlapping_halves=(lambda x: F.silu(x[..., :32]) * x[..., 1:33], ["gated_activation"]),
    halves_of_tokens=(lambda x: F.silu(x[:, :4]) * x[:, 4:], ["gated_activation"]),
    same_half=(lambda x: F.silu(x[..., :32]) * x[..., :32], ["gated_activation"]),
)
def test_only_the_safe_part_is_fused(function, expected, fused):
    compare(function, inputs_of(function))
    assert fused == expected


def half_assigned(q, cos, sin):
    out = torch.zeros_like(q)
    out[..., 0::2] = q[..., 0::2] * cos[..., :4] - q[..., 1::2] * sin[..., :4]
    return out


def read_half_way(q, cos, sin):
    even, odd, out = q[..., 0::2], q[..., 1::2], torch.zeros_like(q)
    out[..., 0::2] = even * cos[..., :4] - odd * sin[..., :4]
    early = out.sum()
    out[..., 1::2] = even * sin[..., :4] + odd * cos[..., :4]
    return out, early


@pytest.mark.usefixtures("formulas")
@cases(
    product_used=(lambda q, cos, sin: ((own := q * cos) + torch.cat(q.chunk(2, -1)[::-1], -1) * sin, own), "elsewhere"),
    mirrored=(lambda q, cos, sin: q * cos + q.flip(-1) * sin, None),
    uneven_halves=(lambda q, cos, sin: q * cos + torch.cat([-q[..., 3:], q[..., :3]], -1) * sin, None),
    another_tensor=(lambda q, k, cos, sin: q * cos + torch.cat([-k[..., 4:], k[..., :4]], -1) * sin, None),
    halves_of_heads=(lambda q, cos, sin: q * cos + torch.cat([-q[:, :, 4:], q[:, :, :4]], 2) * sin, None),
    one_angle_for_all=(lambda q, cos, sin: unbound(q, cos[:1], sin[:1]), None),
    conjugate=(lambda q, turns: as_complex(q, turns.conj()), None),
    half_assigned=(half_assigned, None),
    read_half_way=(read_half_way, "before it is complete"),
    broadcast_up=(lambda q, k: F.silu(q) * k[:1], None),
    relu=(lambda q, k: F.relu(q) * k, None),
    other_sigmoid=(lambda q, k: q * k.sigmoid() * k, None),
    activation_used=(lambda q, k: ((active := F.silu(q)) * k, active), "used elsewhere"),
)
def test_left_alone(function, expected):
    """`expected` is part of the reported reason, or None for what is not even close."""
    report, launched = compare(function, inputs_of(function))
    assert launched == []
    assert {expected in expression.reason for expression in report.skipped} == ({True} if expected else set())


def reading_sizes(q, w, cos, sin):
    normed = rms(q, w)
    return unbound(normed, cos, sin).reshape(normed.shape[0], normed.size(1), -1) + q.new_zeros(normed.shape).flatten(2)


@pytest.mark.usefixtures("quick_kernels")
@pytest.mark.parametrize("backend", ["fused_ops_eager", without_code_generation], ids=["eager", "for_inductor"])
@pytest.mark.parametrize(
    "function",
    [
        lambda q, learned, sin: unbound(rms(q), learned, sin),
        lambda q, w, cos, sin: checkpoint(reading_sizes, q, w, cos, sin, use_reentrant=False),
    ],
    ids=["a learned table", "sizes that are read in a checkpoint"],
)
def test_one_launch_with_every_size_dynamic(function, backend, fused):
    compare(function, inputs_of(function), backend, dynamic=True)
    assert fused[:1] == NORM_TURN
    assert set(fused) == set(NORM_TURN)


def test_an_empty_tensor_may_be_reshaped_at_will():
    def function(x):
        return x.reshape(0, 4, 2, 5) * 2

    with pytest.warns(UserWarning, match="nothing that the operators compute"):
        assert torch.compile(function, backend="fused_ops_eager")(torch.ones(0, 4, 8)).shape == (0, 4, 2, 5)


class Prologue(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.projection, self.norm, self.text_norm = (
            torch.nn.Linear(D, N * D),
            torch.nn.RMSNorm(D, 0.1),
            torch.nn.RMSNorm(D, 0.1),
        )

    def forward(self, video, text, cos, sin):
        video, text = (self.projection(one).unflatten(2, (N, D)) for one in (video, text))
        joined = torch.cat([self.text_norm(text), self.norm(video)], 1)
        tokens = text.shape[1]
        return torch.cat([joined[:, :tokens], unbound(joined[:, tokens:], cos, sin)], 1)


@pytest.mark.usefixtures("quick_kernels")
@pytest.mark.parametrize("backend", ["fused_ops_eager", without_code_generation], ids=["eager", "for_inductor"])
def test_any_number_of_tokens_takes_one_graph_but_another_eps_does_not(backend, fused):
    module = Prologue().to(randn(1).device)
    compiled = torch.compile(module, backend=backend, dynamic=True, fullgraph=True)

    def run(batch, tokens, text):
        inputs = {"video": randn(batch, tokens, D), "text": randn(batch, text, D)}
        return compare(module, inputs | {"cos": randn(tokens, 1, D), "sin": randn(tokens, 1, D)}, compiled=compiled)

    assert [len(run(*sizes).report.fused) for sizes in [(2, 5, 3), (3, 7, 4), (4, 4, 4)]] == [1, 0, 0]
    assert set(fused) == set(ALL_THREE)
    module.text_norm.eps = 2.0
    run(2, 5, 3)
