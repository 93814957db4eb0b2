"""The catalogue. The command, the executors and the tests that every operator gets all take their cases from here."""

import torch
from fused_ops_autotune.cases import activations, dequantize, lists, modulation, norm_rope
from fused_ops_autotune.cases.base import Case, Trial
from fused_ops_autotune.cases.lists import ListFamily
from fused_ops_autotune.cases.rows import RowFamily, RowTrial

from fused_ops.runtime.specs import KERNELS, AnyKernel

ROW_FAMILIES = (
    modulation.FAMILY,
    norm_rope.FAMILY,
    activations.GATED_FAMILY,
    activations.GELU_FAMILY,
    dequantize.FAMILY,
)
FAMILIES: tuple[RowFamily | ListFamily, ...] = (*ROW_FAMILIES, lists.FAMILY)
FAMILY_OF = {op: family for family in FAMILIES for op in family.ops}


def build(case: Case, device: torch.device) -> Trial:
    family = FAMILY_OF[case.op]
    if isinstance(family, RowFamily):
        return RowTrial(family, case, device)
    return family.trials[case.op](case, device)


def covered_by(case: Case) -> list[AnyKernel]:
    """Returns the kernels that the case is there to check and tune. Setting it up may launch others."""
    family = FAMILY_OF[case.op]
    if isinstance(family, RowFamily):
        return [KERNELS[name] for name in family.kernels(case)]
    return family.trials[case.op].covers(case)
