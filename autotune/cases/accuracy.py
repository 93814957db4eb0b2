"""The accuracy standard, against a float64 oracle."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

FLOAT32_LIMIT = 1e-6
FLOAT32_GRADIENT_LIMIT = 1e-5


class Verdict(NamedTuple):
    name: str
    error: float  # relative, in the 2-norm
    limit: float
    passed: bool
    eager_error: float | None = None


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: (not verdict.passed, verdict.error))


def relative_error(got: Tensor, oracle: Tensor) -> float:
    gap, size = (got.to(oracle.device).double() - oracle).norm().item(), oracle.norm().item()
    return gap / size if size else gap


def _float32_error(oracle: Tensor) -> Tensor:
    return 2.0**-22 * (oracle.abs() + oracle.square().mean().sqrt())


def judge(name: str, got: Tensor, oracle: Tensor, float32_limit: float = FLOAT32_LIMIT) -> Verdict:
    """Integers must be exact. 16-bit floats must be the correctly rounded oracle, but for ties and one in a hundred."""
    got = got.to(oracle.device)
    if not got.is_floating_point():
        return Verdict(name, relative_error(got, oracle.double()), 0.0, torch.equal(got, oracle.to(got.dtype)))
    error = relative_error(got, oracle)
    if got.dtype == torch.float32 or got.numel() == 0:
        return Verdict(name, error, float32_limit, error <= float32_limit)
    best = oracle.to(got.dtype).double()
    limit = 1.05 * relative_error(best, oracle)
    matches = (got.double() - oracle).abs() <= (best - oracle).abs() + 2 * _float32_error(oracle)
    return Verdict(name, error, limit, error <= limit and matches.double().mean().item() >= 0.99)


def judge_stochastic(name: str, got: Tensor, oracle: Tensor) -> Verdict:
    """Each bfloat16 element is one of the oracle's two neighbours, and the mean error is within sampling noise."""
    # Just below a power of two, float32's error can carry a value up to where the spacing is double.
    spacing = torch.exp2((oracle.abs() + _float32_error(oracle)).clamp(min=2.0**-126).log2().floor() - 7)
    return judge_unbiased(name, got, oracle, spacing)


def judge_unbiased(name: str, got: Tensor, oracle: Tensor, spacing: Tensor) -> Verdict:
    """Each element is within its `spacing` of the oracle, and the mean error is within sampling noise."""
    got = got.to(oracle.device)
    gaps = got.double() - oracle
    neighbours = bool((gaps.abs() < spacing + _float32_error(oracle)).all())
    # Measured away from zero, where truncation shows. Each term's deviation is at most a half.
    bias = (gaps * oracle.sign() / spacing).clamp(-1, 1).mean().abs().item()
    limit = relative_error(oracle + spacing, oracle)
    return Verdict(name, relative_error(got, oracle), limit, neighbours and bias <= 3 / got.numel() ** 0.5)
