"""Our calls against Triton-Ascend's own driver classes. Only the parts that need CANN are replaced."""

import contextlib
import types

import pytest
import torch
from hivm.executor.driver import driven_by
from triton.backends.ascend.driver import NPUDriver, NPUUtils

from fused_ops.backends import ascend
from fused_ops.backends.base import Target

pytestmark = pytest.mark.every_part


def test_describe(monkeypatch):
    utils, driver = object.__new__(NPUUtils), object.__new__(NPUDriver)
    utils.npu_utils_mod = types.SimpleNamespace(get_arch=lambda: "Ascend910B4", get_aicore_num=lambda: 20)
    driver.utils = utils
    # Triton-Ascend 3.2 asks CANN for the cores, and 3.6 asks torch_npu.
    cores = types.SimpleNamespace(cube_core_num=20, vector_core_num=40)
    npu = types.SimpleNamespace(
        device=contextlib.nullcontext, current_device=lambda: 0, get_device_properties=lambda index: cores
    )
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    monkeypatch.setattr(torch, "get_device_module", lambda _: npu)
    assert ascend.has_triton_ascend()
    with driven_by(driver):
        target = ascend.ASCEND.describe(types.SimpleNamespace(index=0))
    assert target == Target("ascend", "Ascend910B4", "Ascend910B4", 40)
