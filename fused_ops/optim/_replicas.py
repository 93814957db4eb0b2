"""Checks that `max_grad_norm` sees whole gradients in a job of several ranks.

ZeRO and pipeline parallelism give each rank some of the parameters, and leave no mark on them. But replicas have equal
norms, and such parts do not. The ranks compare their first norms through the job's store. A collective would hang if
only some ranks had the optimizer.
"""

import math
import time

import torch

from fused_ops import torch_internals
from fused_ops.errors import ArgumentError

_KEY = "fused_ops/first_norms"
_PATIENCE_SECONDS = 5.0  # waited once, and only if some rank has no such norm
_TOLERANCE = 1e-4  # replicas may sum in other orders


def _published(store: torch.distributed.Store) -> list[list[float]]:
    """Returns each rank's norms. It has one for each of its optimizers."""
    norms: list[list[float]] = [[] for _ in range(torch.distributed.get_world_size())]
    for line in store.get(_KEY).decode().splitlines():
        rank, norm = line.split()
        norms[int(rank)].append(float(norm))
    return norms


def _count(norm: float, norms: list[float]) -> int:
    return sum(math.isclose(norm, other, rel_tol=_TOLERANCE) for other in norms)


def compare(norm: float) -> None:
    """Refuses a norm if another rank has given a different one in its place. A rank that is late proves nothing."""
    if torch.distributed.get_backend() == "fake":  # there are no other ranks
        return
    store, rank = torch_internals.job_store(), torch.distributed.get_rank()
    store.append(_KEY, f"{rank} {norm!r}\n")
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        published = _published(store)
        own = published[rank]
        lacking = {other: norms for other, norms in enumerate(published) if _count(norm, norms) < _count(norm, own)}
        if not lacking or time.monotonic() > deadline:
            break
        time.sleep(0.01)
    for other, norms in lacking.items():
        if rivals := [theirs for theirs in norms if not _count(theirs, own)]:
            raise ArgumentError(
                f"max_grad_norm found a norm of {norm:.6g} on rank {rank} and {rivals[-1]:.6g} on rank {other}, so "
                "each rank has only a part of the gradients, as under ZeRO. Pass the process_group that holds all the "
                "parts. If each rank trains a model of its own, pass a group of that rank alone"
            )
