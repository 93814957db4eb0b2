"""Our calls against Triton-Ascend's own driver classes. Only the parts that need CANN are replaced."""

import contextlib
import types

import torch
import triton
from triton.backends.ascend.driver import NPUDriver, NPUUtils

from fused_ops.backends import ascend
from fused_ops.backends.base import Target


def test_describe(monkeypatch):
    utils, driver = object.__new__(NPUUtils), object.__new__(NPUDriver)
    utils.npu_utils_mod = types.SimpleNamespace(get_arch=lambda: "Ascend910B4", get_aicore_num=lambda: 20)
    driver.utils = utils
    monkeypatch.setattr(triton.runtime.driver, "active", driver)
    monkeypatch.setattr(torch, "get_device_module", lambda _: types.SimpleNamespace(device=contextlib.nullcontext))
    assert ascend.has_triton_ascend()
    assert ascend.ASCEND.describe(types.SimpleNamespace(index=0)) == Target("ascend", "Ascend910B4", "Ascend910B4", 40)
