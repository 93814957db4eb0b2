"""All the families of cases."""

import torch
from fused_ops_autotune.cases.base import Case, Trial
from fused_ops_autotune.cases.family import Family
from fused_ops_autotune.cases.gated_activation import GatedFamily
from fused_ops_autotune.cases.gelu_tanh import GeluFamily
from fused_ops_autotune.cases.lists import ListFamily
from fused_ops_autotune.cases.modulation import ModulationFamily
from fused_ops_autotune.cases.norm_rope import RopeFamily

from fused_ops.runtime.specs import AnyKernel

FAMILIES: tuple[Family, ...] = (ModulationFamily(), RopeFamily(), GatedFamily(), GeluFamily(), ListFamily())
FAMILY_OF = {op: family for family in FAMILIES for op in family.ops}


def build(case: Case, device: torch.device) -> Trial:
    return FAMILY_OF[case.op].trial_type(case.op)(case, device)


def covered_by(case: Case) -> list[AnyKernel]:
    return FAMILY_OF[case.op].trial_type(case.op).covers(case)
