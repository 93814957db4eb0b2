"""Exchanges the axes of tall tiles whose rows are too short to fill a strip of lanes.

Loops then run along the long axis, in whole vectors. A load or a store of such a tile becomes a transposing copy.
"""

from fused_ops.backends.cpu.emit_strip import STRIP
from fused_ops.backends.cpu.parse import JOIN, SPLIT, SWAP, Function, walk

_FEWEST_ROWS = 4 * STRIP  # for the copies to pay
_NEED_THEIR_ORDER = ("tt.reshape", SPLIT, JOIN, SWAP)


def _is_narrow(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and shape[0] >= _FEWEST_ROWS and shape[1] < STRIP


def transpose_narrow_tiles(function: Function) -> None:
    """Changes the function in place, unless it also reorders a narrow tile's lanes."""
    operations = list(walk(function.body))
    narrow = set()
    for operation in operations:
        own = {value for value in (operation.result, *operation.operands) if _is_narrow(value.shape)}
        if own and operation.name in _NEED_THEIR_ORDER:
            return
        narrow |= own
    for operation in operations:
        if operation.name in ("tt.broadcast", "tt.reduce") and narrow & {operation.result, *operation.operands}:
            operation.axis = 1 - operation.axis
    for value in narrow:
        value.shape = value.shape[::-1]
