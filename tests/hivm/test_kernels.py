"""Every jit function of every registered kernel, and the calls that have gone wrong on an Ascend."""

import pytest
import torch
from emulation.cases import CASES, functions_in, unreached
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.compilers.jobs import jobs_of
from support import compare, observed, randn, row_operands

import fused_ops
from hivm.atlas import ATLAS, FEW_CORES
from hivm.executor.driver import IS_3_2


def test_the_cases_reach_every_function_of_every_kernel():
    """With no norm, only a transposed x would loop, and an Ascend gets a copy of that."""
    names = [f"{op}_{way}" for op in ("modulate", "gated_residual") for way in ("forward", "backward")]
    assert unreached(FEW_CORES) == {(name, f"looping_{name.rpartition('_')[2]}") for name in names}


@pytest.mark.parametrize("case", dict.fromkeys(CASES), ids=str)
def test_accuracy(driver, case):
    with observed() as seen:
        verdicts = build(case, torch.device("cpu")).verdicts()
    assert all(verdict.passed for verdict in verdicts), verdicts
    assert [launch.name for launch in driver.launches] == [plan.call.function.name for plan, _ in seen]
    assert functions_in(seen) >= functions_in(jobs_of(case, FEW_CORES))


@pytest.mark.parametrize("width", [64, 1152, 1536, 1920])
def test_a_frozen_float32_norm_with_a_bias(driver, width):
    given = row_operands("ada_layer_norm", (1, 11, width), torch.float32)
    compare("ada_layer_norm", **given, frozen=("scale", "shift", "weight", "bias"))
    assert len(driver.launches) == 2


def test_the_cross_attention_norm_of_wan_under_lora(driver):
    """It has a frozen float32 weight and bias, and no modulation."""
    given = row_operands("gated_residual_ada_layer_norm", (1, 11, 1536), torch.bfloat16)
    given |= {"gate": randn(1, 1536), "weight": randn(1536), "bias": randn(1536)}
    del given["scale"], given["shift"]
    compare("gated_residual_ada_layer_norm", **given, frozen=("gate", "weight", "bias"))
    assert len(driver.launches) == 2


@pytest.mark.every_part
@pytest.mark.parametrize(("norm", "rounded"), [(257, 256), (259, 260)])
def test_a_bfloat16_norm_on_a_tie_goes_to_even(driver, norm, rounded):
    param = torch.zeros(300, dtype=torch.bfloat16)
    param.grad = torch.zeros_like(param)
    param.grad[:3] = torch.tensor({257: [255, 32, 0], 259: [246, 81, 2]}[norm])
    assert param.grad.double().norm() == norm
    assert fused_ops.clip_grad_norm_(param, 1000.0).item() == rounded


@pytest.mark.every_part
def test_eight_bit_moments_with_weights_rounded_to_nearest(driver):
    param = torch.ones(8192, dtype=torch.bfloat16)
    param.grad = torch.ones_like(param)
    with fused_ops.record_launches() as launches:
        fused_ops.optim.AdamW8bit([param], lr=0.25, weight_decay=0, rounding="nearest").step()
    assert "adam8_update" in [launch.kernel for launch in launches]
    assert param.eq(0.75).all()


@pytest.mark.every_part
def test_more_programs_than_the_chip_has_cores(driver, monkeypatch):
    """Each tile is added to once, by the very binary that a small grid gets."""
    if not IS_3_2:  # with no chip, the search for programs to merge would end in silence
        search = "triton.backends.ascend.block_batching._prepare_launch"
        monkeypatch.setattr(search, lambda *_, **__: pytest.fail("Triton-Ascend was left to merge programs"))
    sums, ones = [torch.zeros(60 * 256)], [torch.ones(60 * 256)]
    for programs in (1, 20):
        config = fused_ops.use_config("foreach_add", programs_per_core=programs, block=256, blocks_per_program=1)
        with config, fused_ops.record_launches() as launches:
            fused_ops.foreach_add_(sums, ones)
    assert launches[0].grid[0] > ATLAS.cores
    assert sums[0].eq(2).all()
    assert driver.launches[0].binary == driver.launches[1].binary


def test_offsets_past_2_to_the_31(driver):
    """The storage is mapped lazily, so only the pages that are touched exist."""
    torch.use_deterministic_algorithms(False)
    storage = torch.empty(2**32 + 64, dtype=torch.bfloat16)
    x = storage.as_strided((3, 3, 16), (2**31 - 16, 16, 1)).copy_(torch.randn(3, 3, 16))
    with fused_ops.record_launches() as launches:
        assert torch.equal(fused_ops.modulate(x, torch.ones(16)), x * 2)
    assert launches[0].workspace_bytes == 0
