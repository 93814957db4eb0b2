"""What the engine knows of a tensor. An operator names its tensors by the fields of a named tuple, its record."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Record = Any  # an operator's named tuple, of tensors or of their `Meta`. An absent one is None
Settings = tuple[Any, ...]  # an operator's arguments that are not tensors


class Meta(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


# The fields of a Meta for each tensor. A cached plan is found by these, since bare tuples take half as long to make.
MetasKey = tuple[tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device] | None, ...]


def key_of(tensors: Iterable[Tensor | None]) -> MetasKey:
    return tuple([None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors])


def metas_in(key: MetasKey) -> list[Meta | None]:
    return [None if fields is None else Meta(*fields) for fields in key]


def metas_of(tensors: Iterable[Tensor | None]) -> list[Meta | None]:
    return metas_in(key_of(tensors))


class Output(NamedTuple):
    """Describes a result or a gradient. It is allocated contiguous, unless the operator's `new_result` differs."""

    shape: tuple[int, ...]
    dtype: torch.dtype


Outputs = Mapping[str, Output]  # results by their names, and gradients by their operands'


def given(record: Record) -> dict[str, Any]:
    return {name: item for name, item in zip(record._fields, record, strict=True) if item is not None}
