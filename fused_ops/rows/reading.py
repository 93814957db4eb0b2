"""Takes a record's tensors through the checks of memory, and describes them for the caches of plans."""

import dataclasses
import functools
from collections.abc import Sequence

from fused_ops.backends.base import Backend
from fused_ops.rows.operands import Meta, Record, metas_of
from fused_ops.runtime import memory
from fused_ops.runtime.recognition import Recogniser


@dataclasses.dataclass(frozen=True, eq=False)
class Description:
    """Holds a record's metadata. Equal records get the same object, so later caches compare by identity."""

    metas: tuple[Meta | None, ...]
    extents: list[memory.Extent]  # of the tensors that are given


@functools.lru_cache(maxsize=2048)
def _description_of(metas: tuple[Meta | None, ...]) -> Description:
    return Description(metas, [memory.Extent.of(meta.shape, meta.strides, meta.dtype) for meta in metas if meta])


_READABLE: Recogniser[Description] = Recogniser()  # of records that passed, and needed no copy


def read(names: Sequence[str], tensors: Record, executor: Backend) -> tuple[Record, Description]:
    """Returns the record with `memory.readable` applied to each tensor, and the description of that."""
    present = [tensor for tensor in tensors if tensor is not None]
    key = tuple(map(type, tensors))
    known = _READABLE.find(key, present)
    if known is not None and memory.all_fit(present, known.extents) and not executor.in_private_formats(present):
        return tensors, known
    named = zip(names, tensors, strict=True)
    readable = tensors._make([None if one is None else memory.readable(name, one, executor) for name, one in named])
    description = _description_of(metas_of(readable))
    if all(one is other for one, other in zip(tensors, readable, strict=True)):
        _READABLE.remember(key, present, description)
    return readable, description
