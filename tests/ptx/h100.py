"""Makes fused_ops take the CPU for an H100, whose driver is the PTX executor."""

import contextlib

from emulation.chips import cpu_taken_for
from fused_ops_autotune.chips import CHIPS

from ptx.executor import emulating

H100 = CHIPS["sm_90"]


@contextlib.contextmanager
def on_h100(driver=None):
    with cpu_taken_for(H100), emulating(driver) as active:
        yield active
