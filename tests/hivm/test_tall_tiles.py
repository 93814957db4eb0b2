"""The tiles that only an Ascend gets: any number of rows, several tokens, and several rows of grouped scales."""

import pytest
import torch
from support import compare, observed, randn, row_operands

import fused_ops


@pytest.mark.parametrize(("rows", "sum_rows"), [(2, 2), (3, 1)])
def test_a_norm_with_any_number_of_rows(driver, rows, sum_rows):
    op, shape = "gated_residual_ada_layer_norm", (2, 17, 1040)
    given = row_operands(op, shape, torch.float32)
    with (
        fused_ops.use_config(f"{op}_forward", block_rows=rows),
        fused_ops.use_config(f"{op}_backward", block_h=1152, block_rows=rows, multibuffer=False),
        observed() as seen,
    ):
        compare(op, **given)
    assert [plan.call.arguments["ROWS"] for plan, _ in seen[:2]] == [rows, rows]
    assert seen[1][0].call.arguments["SUM_ROWS"] == sum_rows


def tables(*shape):
    return {"cos": randn(*shape), "sin": randn(*shape)}


def complex_tables(*shape):
    return dict(zip(("cos", "sin"), randn(*shape, 2).unbind(-1), strict=True))


def two_streams(lead, last):
    return {"x": (randn(2, lead, 3, 32), randn(2, last, 3, 32)), "weight": (randn(32), randn(32))}


# The tokens that a tile should get, if it has room for four, and the call.
CALLS = {
    "two streams": (4, lambda: two_streams(4, 16) | tables(20, 32)),
    "an even stream": (2, lambda: two_streams(6, 12) | complex_tables(2, 18, 1, 16)),
    "an odd stream": (1, lambda: two_streams(5, 7) | tables(12, 32)),
    "an even start": (2, lambda: two_streams(4, 12) | tables(8, 20) | {"start": 2, "rotary_dim": 20}),
    "an odd start": (1, lambda: two_streams(4, 12) | tables(8, 32) | {"start": 3}),
    "an odd table": (1, lambda: two_streams(4, 12) | tables(7, 32)),
    "halves": (4, lambda: {"x": randn(1, 8, 3, 40), "weight": randn(40), "interleaved": False} | tables(8, 20)),
    "a bias": (4, lambda: {"x": randn(1, 8, 3, 32), "bias": randn(32), "norm": "layer"} | tables(8, 32)),
    "no norm": (4, lambda: {"x": randn(1, 8, 3, 32), "norm": None} | tables(4, 32)),
    "no table": (4, lambda: two_streams(4, 8)),
    "gaps between tokens": (1, lambda: {"x": randn(1, 8, 2, 3, 32)[:, :, 1]} | tables(8, 32)),
    "a table for each head": (1, lambda: {"x": randn(1, 8, 3, 32), "weight": randn(32)} | tables(1, 8, 3, 32)),
    "a norm across heads": (1, lambda: {"x": randn(1, 8, 3, 32), "weight": randn(96)} | tables(8, 32)),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_tile_of_several_tokens(driver, call):
    tokens, arguments = CALLS[call]
    with (
        fused_ops.use_config("norm_rope_forward", block_heads=12),
        fused_ops.use_config("norm_rope_backward", block_heads=12),
        observed() as seen,
    ):
        compare("norm_rope", **arguments())
    assert [plan.call.arguments["TOKENS"] for plan, _ in seen[:2]] == [tokens, tokens]


@pytest.mark.parametrize(("width", "span", "block_h"), [(200, 64, 256), (1160, 32, 512), (1024, 128, 1024)])
def test_several_rows_of_grouped_scales(driver, width, span, block_h):
    weight = torch.randint(-128, 128, (10, width), dtype=torch.int8)
    scale = randn(10, len(range(0, width, span)))
    with fused_ops.use_config("dequantize", block_h=block_h, block_rows=4), observed() as seen:
        got = fused_ops.dequantize(weight, scale, dtype=torch.float32, block=(1, span))
    assert seen[0][0].call.arguments["ROWS"] == 4
    assert torch.equal(got, weight * scale.repeat_interleave(span, 1)[:, :width])
