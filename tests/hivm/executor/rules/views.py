"""Operations that make a view of memory, and the scalar pipe's loads and stores."""

import itertools
import math
import re

from emulation.errors import Fault
from fused_ops_autotune.compilers.mlir import memref_type

from hivm.executor.core import rule
from hivm.executor.elements import is_float, wrapped
from hivm.executor.memory import BLOCK, Memref, dense_strides
from hivm.executor.pipes import SCALAR

_DYNAMIC = -(2**63)


def _filled(static, dynamic) -> tuple[int, ...]:
    rest = iter(dynamic)
    return tuple(next(rest) if value in (None, _DYNAMIC) else value for value in static)


def _as_typed(memref: Memref, op) -> Memref:
    """The code that follows takes what it can from the type, so the type must be true."""
    kind = memref_type(op.result_types[0])
    strides = dense_strides(memref.shape) if kind.strides is None else kind.strides
    pairs = [(kind.offset, memref.offset), *zip(kind.shape, memref.shape, strict=True)]
    pairs += [pair for size, *pair in zip(memref.shape, strides, memref.strides, strict=True) if size > 1]
    if memref.size and any(said not in (None, actual) for said, actual in pairs):
        raise Fault(f"{memref} is not a {op.result_types[0]}")
    return memref


def _layout(op, operands):
    (source,), *groups = op.segments(operands)
    names = ("static_offsets", "static_sizes", "static_strides")
    return source, *(_filled(op.integers(name), group) for name, group in zip(names, groups, strict=True))


def _groups(op) -> list[list[int]]:
    return [
        [int(axis) for axis in group.split(",")]
        for group in re.findall(r"\[([\d, ]+)\]", op.attributes["reassociation"])
    ]


@rule("hivm.hir.pointer_cast")
def pointer_cast(core, op, *operands):
    kind, ((address,), sizes) = memref_type(op.result_types[0]), op.segments(operands)
    shape = _filled(kind.shape, sizes)
    memref = Memref(kind.space, kind.element, address, 0, shape, dense_strides(shape))
    if kind.space == "gm":
        return memref
    if address % BLOCK:
        raise Fault(f"the allocation at {address} is not aligned")
    return memref._replace(limit=-(-memref.span()[1] // BLOCK) * BLOCK)


@rule("memref.alloca")
def variable(core, op):
    kind = memref_type(op.result_types[0])
    return core.spaces["stack"].allocate(kind.element, kind.shape)


@rule("memref.reinterpret_cast")
def reinterpret_cast(core, op, *operands):
    source, (offset,), shape, strides = _layout(op, operands)
    return _as_typed(source._replace(offset=offset, shape=shape, strides=strides), op)


@rule("memref.subview")
def subview(core, op, *operands):
    source, starts, sizes, steps = _layout(op, operands)
    if min(sizes, default=0) < 0:
        raise Fault(f"a view has the sizes {sizes}")
    offset = source.offset + sum(start * stride for start, stride in zip(starts, source.strides, strict=True))
    # The result may leave out axes whose size is a constant 1.
    wanted, shape, strides = list(memref_type(op.result_types[0]).shape), [], []
    for static, size, step, stride in zip(op.integers("static_sizes"), sizes, steps, source.strides, strict=True):
        if wanted and wanted[0] == (None if static == _DYNAMIC else static):
            wanted.pop(0)
            shape.append(size)
            strides.append(step * stride)
    return _as_typed(source._replace(offset=offset, shape=tuple(shape), strides=tuple(strides)), op)


@rule("memref.collapse_shape")
def collapse_shape(core, op, source):
    shape, strides = [], []
    for group in _groups(op):
        axes = [axis for axis in group if source.shape[axis] != 1] or group[-1:]
        for outer, inner in itertools.pairwise(axes):
            if source.size and source.strides[outer] != source.strides[inner] * source.shape[inner]:
                raise Fault(f"axes {group} of {source} are not contiguous")
        shape.append(math.prod(source.shape[axis] for axis in group))
        strides.append(source.strides[axes[-1]])
    return _as_typed(source._replace(shape=tuple(shape), strides=tuple(strides)), op)


@rule("memref.expand_shape")
def expand_shape(core, op, source, *sizes):
    shape, strides = _filled(op.integers("static_output_shape"), sizes), []
    for group, stride in zip(_groups(op), source.strides, strict=True):
        strides += [stride * dense for dense in dense_strides(shape[group[0] : group[-1] + 1])]
    return _as_typed(source._replace(shape=shape, strides=tuple(strides) or (1,) * len(shape)), op)


@rule("memref.view")
def view(core, op, source, shift, *sizes):
    kind = memref_type(op.result_types[0])
    shape = _filled(kind.shape, sizes)
    return source._replace(element=kind.element, base=source.base + shift, shape=shape, strides=dense_strides(shape))


@rule("memref.cast", "hivm.hir.bitcast")
def cast(core, op, source):
    return _as_typed(source._replace(element=memref_type(op.result_types[0]).element), op)


@rule("memref.dim")
def dim(core, op, source, axis):
    return source.shape[axis]


@rule("memref.extract_strided_metadata")
def strided_metadata(core, op, source):
    return [source._replace(offset=0, shape=(), strides=()), source.offset, *source.shape, *source.strides]


def _element_at(memref: Memref, indices) -> Memref:
    offset = memref.offset + sum(index * stride for index, stride in zip(indices, memref.strides, strict=True))
    return memref._replace(offset=offset, shape=(), strides=())


@rule("memref.load")
def load(core, op, memref, *indices):
    place = _element_at(memref, indices)
    core.pipes.issue(SCALAR, [place], [])
    value = core.read(place)[()]
    return value if is_float(memref.element) else wrapped(int(value), memref.element)


@rule("memref.store")
def store(core, op, value, memref, *indices):
    if memref.space == "gm":
        raise Fault("a scalar store to global memory goes through a cache that the cores do not keep coherent")
    place = _element_at(memref, indices)
    core.pipes.issue(SCALAR, [], [place])
    core.write(place, value)
