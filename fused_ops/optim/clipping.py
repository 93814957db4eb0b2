"""The norms that a step clips by, and the guards against a norm that is partial or never finite."""

import dataclasses
import math
import time
from typing import Any

import torch
from torch import Tensor

from fused_ops import torch_internals
from fused_ops.backends import has_streams
from fused_ops.errors import ArgumentError
from fused_ops.ops import shards
from fused_ops.ops.list_norms.functions import norms_of_whole_tensors
from fused_ops.ops.list_norms.squares import global_sum_of_squares, sum_of_squares
from fused_ops.optim.groups import ParamGroup
from fused_ops.optim.rule import Step

_NORMS_KEY = "fused_ops/first_norms"
_PATIENCE_SECONDS = 5.0  # waited once, and only if some rank has no such norm
_TOLERANCE = 1e-4  # replicas may sum in other orders
SKIPS_IN_A_RUN = 8


@dataclasses.dataclass(frozen=True)
class Ranks:
    """Holds the `process_group` option. A process group cannot be copied, so a copy of the optimizer shares it."""

    group: "torch.distributed.ProcessGroup"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self


def refuse_unseen_shards(group: ParamGroup, ranks: Ranks | None) -> None:
    """Refuses to clip FSDP1's shards, which look like plain tensors."""
    if group["max_grad_norm"] and ranks is None and shards.world_size() > 1:
        reason = "The norm would be that of one rank's shards, unless you pass the process_group that holds them"
        shards.refuse_fsdp1(group["params"], "max_grad_norm", reason)
    if group.get("max_tensor_norm"):
        shards.refuse_fsdp1(group["params"], "max_tensor_norm", "A norm would be that of one rank's shard")


def add_norms(step: Step, of_each_tensor: bool) -> None:
    """Sets the step's `squares`, and its `tensor_norms` too if each gradient is clipped by its own."""
    grads, scale = step.lists["grads"], step.grad_scale
    if of_each_tensor:
        norms = norms_of_whole_tensors(grads)
        norms = norms if scale is None else norms / scale.to(norms.device).reshape(())
        step.tensor_norms, step.squares = norms, norms.square().sum()
    elif shards.any_distributed(grads):
        step.squares = global_sum_of_squares(grads, scale)
    else:
        step.squares = sum_of_squares(grads, scale)


def _published(store: torch.distributed.Store) -> list[list[float]]:
    """Returns each rank's norms. A rank has one for each of its optimizers."""
    norms: list[list[float]] = [[] for _ in range(torch.distributed.get_world_size())]
    for line in store.get(_NORMS_KEY).decode().splitlines():
        rank, norm = line.split()
        norms[int(rank)].append(float(norm))
    return norms


def _count(norm: float, norms: list[float]) -> int:
    return sum(math.isclose(norm, other, rel_tol=_TOLERANCE) for other in norms)


def compare_with_other_ranks(norm: float) -> None:
    """Refuses a norm if another rank has given a different one in its place. A rank that is late proves nothing.

    ZeRO and pipeline parallelism give each rank some of the parameters, and leave no mark on them. But replicas have
    equal norms, and such parts do not. The ranks compare their first norms through the job's store. A collective would
    hang if only some ranks had the optimizer.
    """
    if torch.distributed.get_backend() == "fake":  # there are no other ranks
        return
    store, rank = torch_internals.job_store(), torch.distributed.get_rank()
    store.append(_NORMS_KEY, f"{rank} {norm!r}\n")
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


class SkippedSteps:
    """Notices a run of skipped steps, without waiting for the device.

    It reads the steps' flags `SKIPS_IN_A_RUN` at a time, so a run of twice that length is always found.
    """

    def __init__(self) -> None:
        self._flags: list[Tensor] = []
        self._verdict: Tensor | None = None  # on its way to the host
        self._arrival: Any = None

    def ends_a_run(self, skipped: Tensor | None) -> bool:
        """Takes one step's flag. Returns whether `SKIPS_IN_A_RUN` steps in a row have lately been skipped."""
        if skipped is None or skipped.is_meta:
            return False
        module = torch.get_device_module(skipped.device) if has_streams(skipped.device) else None
        if module is not None and module.is_current_stream_capturing():
            return False
        self._flags.append(skipped)
        if len(self._flags) >= SKIPS_IN_A_RUN and self._verdict is None:
            flags, self._flags = [flag.to(skipped.device) for flag in self._flags[-SKIPS_IN_A_RUN:]], []
            self._verdict = torch.stack(flags).all().to("cpu", non_blocking=True)
            self._arrival = None if module is None else module.current_stream(skipped.device).record_event()
        if self._verdict is None or (self._arrival is not None and not self._arrival.query()):
            return False
        verdict, self._verdict = self._verdict, None
        return bool(verdict)
