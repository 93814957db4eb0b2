"""How the operands of `norm_rope` appear to its kernels, and to a shapes file."""

from typing import NamedTuple

import torch

from fused_ops.backends.base import Backend
from fused_ops.checks import dtype_name
from fused_ops.ops.norm_rope.records import (
    BIASES,
    STREAMS,
    TABLES,
    WEIGHTS,
    BackwardInputs,
    Operands,
    Options,
    is_across_heads,
    tokens_of,
)
from fused_ops.rows.records import Meta, given
from fused_ops.rows.views import Copy
from fused_ops.runtime.strides import contiguous_strides


class Strides(NamedTuple):
    batch: int
    token: int
    head: int
    column: int


def at_rank_4(meta: Meta) -> Meta:
    if len(meta.shape) == 4:
        return meta
    (tokens, entries), (token, column) = meta.shape, meta.strides
    return meta._replace(shape=(1, tokens, 1, entries), strides=(0, token, 0, column))


def strides_of(meta: Meta, copy: Copy | None) -> Strides:
    """A size of 1 gets a stride that does not depend on the other sizes, so that it causes no new compilation."""
    shape, strides, *_ = at_rank_4(meta)
    of_lone = (0, 0, shape[-1], 1)
    actual = strides if copy is None else contiguous_strides(shape)
    return Strides(*(lone if size == 1 else stride for size, stride, lone in zip(shape, actual, of_lone, strict=True)))


def _is_readable(meta: Meta, steps: tuple[int, ...], backend: Backend) -> bool:
    strides = strides_of(meta, None)
    rows_overlap = at_rank_4(meta).shape[2] > 1 and strides.head < strides.column * meta.shape[-1]
    return strides.column in steps and meta.dtype != torch.float64 and (backend.reads_any_rows or not rows_overlap)


def copies_for(read: dict[str, Meta], backend: Backend) -> dict[str, Copy]:
    """The two tables share their strides. Their entries may be every second element, as a complex table's are."""
    awkward = [name for name in (*WEIGHTS, *BIASES) if name in read and read[name].strides != (1,)]
    awkward += [name for name in ("d_out", *STREAMS) if name in read and not _is_readable(read[name], (1,), backend)]
    if "cos" in read:
        are_alike = strides_of(read["cos"], None) == strides_of(read["sin"], None)
        if not (are_alike and all(_is_readable(read[name], (1, 2), backend) for name in TABLES)):
            awkward += TABLES
    return {
        name: Copy(meta.shape, meta.shape, torch.float32 if meta.dtype == torch.float64 else meta.dtype)
        for name, meta in read.items()
        if name in awkward
    }


def forms(metas: Operands | BackwardInputs, options: Options) -> dict[str, str]:
    """Returns each operand's dtype, and the words for what changes the code."""
    described = {name: dtype_name(meta.dtype) for name, meta in given(metas).items() if name in Operands._fields}
    if is_across_heads(metas):
        described["bias" if metas.weight is None else "weight"] += " across"
    if metas.cos is not None:
        table, words = at_rank_4(metas.cos), []
        if table.shape[-1] != (options.rotary_dim or metas.x.shape[-1]):
            words.append("half")
        if strides_of(table, None).column == 2:
            words.append("stepped")
        if table.shape[2] > 1:
            words.append("per-head")
        described["cos"] = " ".join([described["cos"], *words])
    return described


def words_for(metas: Operands | BackwardInputs, options: Options) -> list[str]:
    norm = {"rms": [], "layer": ["layer"], None: ["no-norm"]}[options.norm]
    return norm + (["halves"] if metas.cos is not None and not options.interleaved else [])


def recorded(metas: Operands, options: Options) -> dict[str, object]:
    batch, _, heads, width = metas.x.shape
    call: dict[str, object] = {"op": "norm_rope", "shape": [batch, tokens_of(metas), heads, width]}
    call |= {"operands": forms(metas, options), "options": words_for(metas, options)}
    return call | ({"rotary_dim": options.rotary_dim} if options.rotary_dim and metas.cos is not None else {})
