"""The RMS norm of zentorch, AMD's extension for its processors. The families make the peer `zentorch` with it."""

import functools
import importlib
import importlib.util

import torch
from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.cases.rows import plain_rms_norm, vector_for
from torch import Tensor

PEER = "zentorch"


def can_run(case: Case, device: torch.device) -> bool:
    """Its norm has no backward."""
    return device.type == "cpu" and "backward" not in case.options and importlib.util.find_spec(PEER) is not None


@functools.cache
def _check_that_it_computes(dtype: torch.dtype) -> None:
    """On a processor that it has no kernel for, such as one without AVX-512, it returns memory that it never wrote."""
    importlib.import_module(PEER)
    x, weight = torch.linspace(-1, 2, 256).view(4, 64).to(dtype), torch.linspace(1, 2, 64).to(dtype)
    theirs = torch.ops.zentorch.zentorch_rms_norm(x, weight, 1e-6)
    if not torch.allclose(theirs, plain_rms_norm(x, weight, 1e-6), rtol=0.05):
        raise RuntimeError(f"its RMS norm gives wrong results in {dtype} on this processor")


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    _check_that_it_computes(x.dtype)
    return torch.ops.zentorch.zentorch_rms_norm(x.contiguous(), vector_for(x, weight, 1), eps)
