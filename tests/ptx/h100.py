"""Makes fused_ops take the CPU for an H100, whose driver is the PTX executor."""

import contextlib
from unittest import mock

from fused_ops_autotune.chips import CHIPS

from fused_ops import backends
from fused_ops.runtime import scope
from ptx.executor import emulating

H100 = CHIPS["sm_90"]


@contextlib.contextmanager
def on_h100(driver=None):
    """CPU tensors get the gpu backend, unless another is asked for. From `Gpu.run` on, nothing is replaced."""
    choose = backends.choose

    def choose_gpu(device, requested):
        return choose(device, requested or "gpu")

    with (
        mock.patch.object(backends, "choose", choose_gpu),
        mock.patch.object(backends.GPU, "device_type", "cpu"),
        mock.patch.object(backends.GPU, "describe", return_value=H100),
        emulating(driver) as active,
    ):
        scope.forget_plans()
        try:
            yield active
        finally:
            scope.forget_plans()
