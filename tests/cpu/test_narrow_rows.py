"""Rows of up to 16 elements get tall tiles on a CPU, which the translator transposes."""

import pytest
import torch
from fused_ops_autotune.cases import workloads
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.cases.modulation import row_case

import fused_ops

CASES = [
    row_case("gated_residual_ada_layer_norm", "narrow", (2, 301, 5), "bfloat16"),
    row_case("ada_rms_norm", "narrow", (2, 301, 16), "float32", "float32 per-token"),
    row_case("modulate", "narrow", (2, 301, 11), "float16"),
    *workloads.select("gated_activation", shape=(2, 301, 6))[:1],
]


@pytest.mark.parametrize("case", [*CASES, *(case.having("backward") for case in CASES)], ids=str)
def test_tiles_that_are_cut_along_both_axes(case):
    with fused_ops.use_backend("cpu"), fused_ops.record_launches() as launches:
        assert all(verdict.passed for verdict in build(case, torch.device("cpu")).verdicts())
    assert launches[0].config["block_rows"] >= 128
