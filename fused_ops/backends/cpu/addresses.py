"""Reads a tile of addresses as a base and strides, and a mask as counts, so that accesses become plain vectors."""

from typing import NamedTuple

from fused_ops.backends.cpu.parse import Operation, UnsupportedKernel, Value

Term = int | str  # a number that is known now, or a C expression


def add(a: Term, b: Term) -> Term:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    if a == 0 or b == 0:
        return a or b
    return f"({a} + {b})"


def multiply(a: Term, b: Term) -> Term:
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    if a == 0 or b == 0:
        return 0
    if a == 1 or b == 1:
        return b if a == 1 else a
    return f"((i64){a} * {b})"


class Affine(NamedTuple):
    """An address is base + the sum of index * stride. Unlike Triton's int32 offsets, it never wraps."""

    base: Term
    strides: tuple[Term, ...]

    @property
    def is_uniform(self) -> bool:
        return not any(self.strides)


def affine(value: Value) -> Affine | None:
    source, flat = value.source, (0,) * len(value.shape)
    if source is not None and source.name == "arith.constant" and value.element in ("i32", "i64"):
        return Affine(int(source.literal), flat)
    if not value.shape:
        return Affine(value.name, ())
    if source is None:
        return None
    if source.name == "tt.make_range":
        return Affine(int(source.literal), (1,))
    operands = [found for operand in source.operands if (found := affine(operand))]
    if not operands or len(operands) < len(source.operands):
        return None
    a, b = operands[0], operands[-1]
    if source.name == "tt.splat":
        return Affine(a.base, flat)
    if source.name == "tt.broadcast":
        return Affine(a.base, (a.strides[0], 0) if source.axis == 0 else (0, a.strides[0]))
    if source.name == "arith.extsi":
        return a
    if source.name in ("arith.addi", "tt.addptr"):
        return Affine(add(a.base, b.base), tuple(map(add, a.strides, b.strides)))
    if source.name == "arith.muli" and (a.is_uniform or b.is_uniform):
        varying, factor = (b, a.base) if a.is_uniform else (a, b.base)
        return Affine(multiply(varying.base, factor), tuple(multiply(stride, factor) for stride in varying.strides))
    return None


def address_of(access: Operation) -> Affine:
    found = affine(access.operands[0])
    if found is None:
        raise UnsupportedKernel(access.name, "with addresses that are not a base plus strides")
    return found


def origin_of(access: Operation) -> Value:
    """Returns the parameter, or the integer turned pointer, that a load or a store starts from."""
    pointer = access.operands[0]
    while pointer.source is not None and pointer.source.name != "tt.int_to_ptr":
        if pointer.source.name not in ("tt.addptr", "tt.splat", "tt.broadcast", "tt.bitcast"):
            raise UnsupportedKernel(pointer.source.name, "on pointers")
        pointer = pointer.source.operands[0]
    return pointer


class Bound(NamedTuple):
    """A bound holds where the index along `axis` is below `limit`."""

    axis: int
    limit: Term


def _float_bound(index: Value, limit: Value) -> list[Bound] | None:
    """Recognises `float(arange) < limit`, which kernels write for Ascend's sake."""
    if index.source is None or index.source.name != "arith.sitofp" or limit.source is None:
        return None
    if affine(index.source.operands[0]) != Affine(0, (1,)):
        return None
    if limit.source.name == "tt.splat":
        return [Bound(0, f"count_below({limit.source.operands[0].name})")]
    if limit.source.name == "arith.constant" and "x" not in limit.source.literal:
        return [Bound(0, f"count_below({limit.source.literal}f)")]
    return None


def bounds_of(mask: Value) -> list[Bound] | None:
    """Returns bounds that all hold exactly where the mask is true, if there are such."""
    source = mask.source
    if source is None:
        return None
    if source.name == "tt.splat":
        return [Bound(0, f"({source.operands[0].name} ? {mask.shape[0]} : 0)")]
    if source.name == "tt.broadcast":
        inner = bounds_of(source.operands[0])
        return inner and [Bound(source.axis, bound.limit) for bound in inner]
    if source.name == "arith.andi":
        first, second = map(bounds_of, source.operands)
        return first and second and first + second
    if (source.name, source.literal) == ("arith.cmpf", "olt"):
        return _float_bound(*source.operands)
    if (source.name, source.literal) == ("arith.cmpi", "slt"):
        index, limit = map(affine, source.operands)
        if index and limit and limit.is_uniform and index.strides in ((1,), (1, 0), (0, 1)):
            return [Bound(index.strides.index(1), add(limit.base, multiply(index.base, -1)))]
    return None


def mask_of(access: Operation) -> Value | None:
    position = 1 if access.name == "tt.load" else 2
    return access.operands[position] if position < len(access.operands) else None


def access_bounds(access: Operation) -> list[Bound]:
    mask = mask_of(access)
    bounds = [] if mask is None else bounds_of(mask)
    if bounds is None:
        raise UnsupportedKernel(access.name, "with a mask that is not `index < count`")
    if access.name == "tt.load" and len(access.operands) == 3:
        other = access.operands[2].source
        if other is None or other.name != "arith.constant" or other.literal.strip("0.e+"):
            raise UnsupportedKernel(access.name, "of a tile, with `other` not zero")
    return bounds
