"""The chips that can be planned and compiled for without being there."""

import dataclasses

import torch

from fused_ops import ArgumentError
from fused_ops.backends import CPU
from fused_ops.backends.base import Target

CHIPS = {
    "sm_80": Target("gpu", "NVIDIA A100-SXM4-80GB", "sm_80", 108),
    "sm_86": Target("gpu", "NVIDIA GeForce RTX 3090", "sm_86", 82),
    "sm_89": Target("gpu", "NVIDIA GeForce RTX 4090", "sm_89", 128),
    "sm_90": Target("gpu", "NVIDIA H100 80GB HBM3", "sm_90", 132),
    "sm_100": Target("gpu", "NVIDIA B200", "sm_100", 148),
    "sm_120": Target("gpu", "NVIDIA GeForce RTX 5090", "sm_120", 170),
    "gfx942": Target("gpu", "AMD Instinct MI300X", "gfx942", 304),
    "Ascend910B1": Target("ascend", "Ascend910B1", "Ascend910B1", 48),
    "Ascend910B2": Target("ascend", "Ascend910B2", "Ascend910B2", 48),
    "Ascend910B3": Target("ascend", "Ascend910B3", "Ascend910B3", 40),
    "Ascend910B4": Target("ascend", "Ascend910B4", "Ascend910B4", 40),
    "Ascend910_9382": Target("ascend", "Ascend910_9382", "Ascend910_9382", 48),
    "Ascend950PR": Target("ascend", "Ascend950PR_9579", "Ascend950PR_9579", 56),
    "cpu": CPU.describe(torch.device("cpu")),
    **{f"cpu-{name}": Target("cpu", name, name) for name in ("avx512-bf16", "avx512", "avx2", "x86_64", "aarch64")},
}
UNTUNED_H100 = dataclasses.replace(CHIPS["sm_90"], name="an H100 with no table")  # so that it gets the heuristics


def chip(name: str) -> Target:
    for short, target in CHIPS.items():
        if name.lower() in (short.lower(), target.arch.lower()):
            return target
    raise ArgumentError(f"target is {name!r}; expected one of {', '.join(CHIPS)}")
