"""Loads, stores and asynchronous copies."""

import numpy as np
from emulation.errors import Unsupported, require

from ptx.executor.bits import constant, dtype_of, join, split
from ptx.executor.instructions.registry import ANY, handles
from ptx.executor.shared_memory import Access

_SPACE = r"\.(global|shared|shared::cta)"
_CACHE_HINTS = r"(\.(nc|ca|cg|cs|cv|wb|wt|L[12]::\w+))*"
_MATRICES = r"matrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared(::cta)?\.b16"


def narrowest_shared_access(kernel):
    """Returns its width in bytes, up to 4."""
    widths = [4]
    for instruction in kernel.code:
        if ".shared" in instruction.name and instruction.opcode != "cp":
            widths.append(dtype_of(instruction.kind).itemsize)
    return min(widths)


def _address(blocks, operand):
    base, *offsets = operand
    return blocks.get(base, "s64") + sum(int(offset, 0) for offset in offsets)


def _shared_access(blocks, address):
    return Access(
        blocks=blocks.gather(blocks.slots[:, None]),
        threads=blocks.gather(blocks.get("%tid.x", "s32")),
        addresses=blocks.gather(address),
    )


def _read_global(blocks, addresses, width):
    blocks.launch.counts.bytes_read += addresses.size * width
    return blocks.launch.memory.read(addresses, width)


def _read(blocks, space, address, kind, count):
    width = count * dtype_of(kind).itemsize
    if space == "global":
        data = _read_global(blocks, blocks.gather(address), width)
    else:
        data = blocks.shared.read(_shared_access(blocks, address), width)
    return [blocks.scatter(np.ascontiguousarray(column)) for column in data.view(dtype_of(kind)).T]


def _write(blocks, space, address, values):
    data = np.stack([blocks.gather(value) for value in values], axis=1).view(np.uint8)
    if space == "global":
        blocks.launch.counts.bytes_written += data.size
        blocks.launch.memory.write(blocks.gather(address), data)
    else:
        blocks.shared.write(_shared_access(blocks, address), data)


@handles(rf"ld\.param(::entry)?{ANY}")
def load_parameter(blocks, instruction):
    _, (name, *offsets) = instruction.operands
    bits = blocks.launch.parameters[name] >> (8 * sum(map(int, offsets)))
    blocks.set_result(instruction, constant(str(bits), instruction.kind))


@handles(rf"ld{_SPACE}{_CACHE_HINTS}(\.v[24])?{ANY}")
def load(blocks, instruction):
    targets, place, *_cache_policy = instruction.operands
    values = _read(blocks, instruction.modifiers[0], _address(blocks, place), instruction.kind, len(targets))
    for name, value in zip(targets, values, strict=True):
        blocks.set(name, value)


@handles(rf"st{_SPACE}{_CACHE_HINTS}(\.v[24])?{ANY}")
def store(blocks, instruction):
    place, sources, *_cache_policy = instruction.operands
    values = [blocks.get(name, instruction.kind) for name in sources]
    _write(blocks, instruction.modifiers[0], _address(blocks, place), values)


@handles(r"createpolicy\.fractional\.L2::\w+\.b64")
def create_cache_policy(blocks, instruction):
    """There is no cache, so nothing reads it."""
    blocks.set_result(instruction, constant("0", "b64"))


def _matrix_places(blocks, instruction, place, matrix):
    """Lanes 8n to 8n + 7 give the addresses of the rows of matrix n. Every lane holds two of its elements."""
    blocks.require_all_threads()
    lane, places = blocks.get("%laneid", "s32"), []
    for half in range(2):
        row, column = lane // 4, lane % 4 * 2 + half
        if "trans" in instruction.modifiers:
            row, column = column, row
        row_start = blocks.from_lanes(_address(blocks, place), 8 * matrix + row)
        require(row_start % 16 == 0, "misaligned matrix row", row_start)
        places.append(row_start + 2 * column)
    return places


@handles(f"ld{_MATRICES}")
def load_matrices(blocks, instruction):
    targets, place = instruction.operands
    # A target may be the register that holds the address, so all addresses come first.
    places = [_matrix_places(blocks, instruction, place, matrix) for matrix in range(len(targets))]
    for name, addresses in zip(targets, places, strict=True):
        halves = []
        for address in addresses:
            halves += _read(blocks, "shared", address, "b16", count=1)
        blocks.set(name, join(halves))


@handles(f"st{_MATRICES}")
def store_matrices(blocks, instruction):
    place, sources = instruction.operands
    for matrix, name in enumerate(sources):
        addresses = _matrix_places(blocks, instruction, place, matrix)
        for address, half in zip(addresses, split(blocks.get(name, "b32"), 2), strict=True):
            _write(blocks, "shared", address, [half])


@handles(r"cp\.async\.c[ag]\.shared\.global(\.L2::\d+B)?")
def copy_asynchronously(blocks, instruction):
    """A fourth operand says how many bytes to read. The rest are filled with zeros."""
    target, source, (width_text,), *optional = instruction.operands
    (size_name,) = optional[0] if optional else (width_text,)
    width, sizes = int(width_text, 0), blocks.gather(blocks.get(size_name, "u32"))
    is_read = sizes == width
    if not (is_read | (sizes == 0)).all():
        raise Unsupported("a partial copy")
    data = np.zeros((sizes.size, width), np.uint8)
    data[is_read] = _read_global(blocks, blocks.gather(_address(blocks, source))[is_read], width)
    blocks.shared.write(_shared_access(blocks, _address(blocks, target)), data, is_asynchronous=True)


@handles(r"cp\.async\.commit_group")
def commit_copies(blocks, instruction):
    blocks.require_all_threads()
    blocks.shared.commit_copies()


@handles(r"cp\.async\.wait_group")
def wait_for_copies(blocks, instruction):
    blocks.require_all_threads()
    ((groups_left,),) = instruction.operands
    blocks.shared.wait_for_copies(int(groups_left, 0))


@handles(r"cp\.async\.wait_all")
def wait_for_all_copies(blocks, instruction):
    commit_copies(blocks, instruction)
    blocks.shared.wait_for_copies(0)
