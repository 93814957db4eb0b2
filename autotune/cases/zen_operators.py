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


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """It takes only a matrix. Given more dimensions, it silently leaves most of its result unwritten."""
    rows = x.contiguous().view(-1, x.shape[-1])
    return torch.ops.zentorch.zentorch_rms_norm(rows, weight, eps).view(x.shape)


@functools.cache
def _check_that_it_computes(dtype: torch.dtype) -> None:
    """In a dtype that the processor lacks, such as float16 with AVX2, it writes nothing and raises no error."""
    importlib.import_module(PEER)
    x, weight = torch.linspace(-1, 2, 384).view(2, 3, 64).to(dtype), torch.linspace(1, 2, 64).to(dtype)
    if not torch.allclose(_rms_norm(x, weight, 1e-6), plain_rms_norm(x, weight, 1e-6), rtol=0.05):
        raise RuntimeError(f"its RMS norm gives wrong results in {dtype} on this processor")


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    _check_that_it_computes(x.dtype)
    return _rms_norm(x, vector_for(x, weight, 1), eps)
