"""Checks that `max_grad_norm` sees whole gradients in a job of several ranks.

ZeRO and pipeline parallelism give each rank some of the parameters, and leave no mark on them. But replicas have equal
norms, and such parts do not. The ranks compare their first norms through the job's store. A collective would hang if
only some ranks had the optimizer.
"""

import math
import time
from typing import NamedTuple

import torch

from fused_ops import torch_internals
from fused_ops.errors import ArgumentError

_KEY = "fused_ops/first_norms"
_PATIENCE_SECONDS = 5.0  # waited once, and only if some rank has no such norm
_TOLERANCE = 1e-4  # replicas may sum in other orders


class _Norm(NamedTuple):
    rank: int
    value: float


def _are_equal(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_TOLERANCE) or not (math.isfinite(one) or math.isfinite(other))


def _published(store: torch.distributed.Store) -> list[_Norm]:
    pairs = [line.split() for line in store.get(_KEY).decode().splitlines()]
    return [_Norm(int(rank), float(value)) for rank, value in pairs]


def _is_on_every_rank(norm: _Norm, published: list[_Norm]) -> bool:
    """A rank may have several optimizers, so each other rank must have given this value as often as it has."""
    counts = [0] * torch.distributed.get_world_size()
    for other in published:
        counts[other.rank] += _are_equal(norm.value, other.value)
    return min(counts) >= counts[norm.rank]


def compare(value: float) -> bool:
    """Refuses a norm that differs from another rank's. Returns False if the next step must be compared too."""
    if torch.distributed.get_backend() == "fake":  # there are no other ranks
        return True
    store, own = torch_internals.job_store(), _Norm(torch.distributed.get_rank(), value)
    store.append(_KEY, f"{own.rank} {own.value!r}\n")
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not _is_on_every_rank(own, published := _published(store)):
        if time.monotonic() > deadline:
            _refuse_other_norms(own, published)
            return True
        time.sleep(0.01)
    return 0 < value < math.inf  # parts could agree on zero, or on an overflow


def _refuse_other_norms(own: _Norm, published: list[_Norm]) -> None:
    for other in published:
        is_a_rival = other.rank != own.rank and not _are_equal(own.value, other.value)
        if is_a_rival and not _is_on_every_rank(other, published):
            raise ArgumentError(
                f"max_grad_norm found a norm of {own.value:.6g} on rank {own.rank} and {other.value:.6g} on rank "
                f"{other.rank}, so each rank has only a part of the gradients, as under ZeRO. Pass the process_group "
                "that holds all the parts. If each rank trains a model of its own, pass a group of that rank alone"
            )
