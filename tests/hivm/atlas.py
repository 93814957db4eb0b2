"""Makes fused_ops take the CPU for an Atlas A2, whose driver is the HIVM executor."""

import contextlib
import dataclasses
from unittest import mock

import torch
from emulation.chips import cpu_taken_for
from fused_ops_autotune.chips import CHIPS
from fused_ops_autotune.compilers import bishengir

from fused_ops import backends
from hivm.executor import Driver, emulating

ATLAS = CHIPS["Ascend910B2"]
FEW_CORES = dataclasses.replace(ATLAS, cores=3)  # so that programs loop on small input as they do on large
RELEASE = bishengir.release(bishengir.compiler_path())
MAIN_RELEASE = "2.1.0"  # the compiler inside Triton-Ascend 3.6


@contextlib.contextmanager
def on_atlas():
    with (
        cpu_taken_for(FEW_CORES),
        mock.patch.object(backends.ASCEND, "in_private_formats", return_value=[]),
        mock.patch.object(torch.cpu, "device", contextlib.nullcontext, create=True),
        emulating(Driver(FEW_CORES.arch, FEW_CORES.cores)) as driver,
    ):
        yield driver
