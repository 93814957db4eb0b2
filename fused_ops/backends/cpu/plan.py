"""Step 3: decides which operations on tiles share a loop over lanes, and which tiles need an array.

A run of operations with no control flow is cut into stages. A stage computes its scalars, and then has one loop for
each shape. A new stage starts only where a whole tile must be finished first, as after a sum.

Only effects are placed in loops: stores, sums and writes to arrays. A loop computes in registers whatever they need.
If two loops need one tile, the second computes it again when that is cheap, and otherwise reads it from an array.

This relies on what the operators' overlap checks ensure. Memory that is written through one parameter is reached
through no other. Addresses from a manifest overlap each other at the same lane or not at all.
"""

import collections
import dataclasses
import functools

from fused_ops.backends.cpu.addresses import address_of, origin_of
from fused_ops.backends.cpu.parse import ASSIGN, CARRY, JOIN, SPLIT, Function, Operation, Value, walk

KEEP = "keep"  # an effect: writes a tile to its array
_ACCESSES = ("tt.load", "tt.store")
_REORDERINGS = ("tt.reshape", SPLIT, JOIN)
_WORTH_REPEATING = 6  # operations. An array costs a store and a load, and pushes the tile out of L1


@dataclasses.dataclass(eq=False)
class Loop:
    shape: tuple[int, ...]
    effects: list[Operation] = dataclasses.field(default_factory=list)
    # The loops of one shape in a run are passes over one tile. They share the prefetching for the next tile evenly,
    # so that memory stays busy while a pass only computes.
    prefetched: list[Operation] = dataclasses.field(default_factory=list)
    pass_number: int = 0
    passes: int = 1


@dataclasses.dataclass
class Control:
    operation: Operation
    blocks: list[list["Step"]]


# A bare operation is on scalars, or is an access with strided lanes, which fills or empties an array.
Step = Operation | Loop | Control


@dataclasses.dataclass
class Plan:
    steps: list[Step]
    arrays: dict[Value, Loop | None]  # with the loop that computes the tile, where it is read from registers instead


def _loop_shape(operation: Operation) -> tuple[int, ...]:
    """The shape is empty for an operation that is not done lane by lane."""
    if operation.name == "tt.reduce":
        return operation.operands[0].shape
    if operation.name in _ACCESSES and operation.result.shape and address_of(operation).strides[-1] != 1:
        return ()
    return operation.result.shape


def _prefetching_shape(access: Operation) -> tuple[int, ...]:
    """A transposed access has no loop of its own, so the loops that compute on its tile prefetch for it."""
    if len(access.result.shape) == 2 and address_of(access).strides[0] == 1:
        return access.result.shape
    return _loop_shape(access)


def _memory_of(access: Operation) -> Value | None:
    """Returns the parameter that an access goes through, or None for all that manifests lead to."""
    origin = origin_of(access)
    return origin if origin.source is None else None


class _Planner:
    def __init__(self, function: Function) -> None:
        self.arrays: dict[Value, Loop | None] = {variable: None for variable in function.variables if variable.shape}
        self._written = {_memory_of(store) for store in walk(function.body) if store.name == "tt.store"}
        self._users = collections.defaultdict(list)
        for operation in walk(function.body):
            for operand in operation.operands:
                self._users[operand].append(operation)
        self.holds_data = functools.cache(self._holds_data)

    def _holds_data(self, value: Value) -> bool:
        """Other tiles are made of ranges and scalars alone, so any loop can compute them."""
        if not value.shape:
            return False
        if value.source is None or value.source.name in ("tt.load", "tt.reduce", *_REORDERINGS):
            return True
        return any(map(self.holds_data, value.source.operands))

    def is_ordered(self, operation: Operation) -> bool:
        """Returns whether it touches memory that the kernel writes."""
        return operation.name in _ACCESSES and _memory_of(operation) in self._written

    def is_cheap(self, value: Value) -> bool:
        """Returns whether the tile is cheap to compute again, from arrays and from memory that does not change."""
        needed, waiting = set(), [value]
        while waiting:
            tile = waiting.pop()
            if tile.source and tile.source not in needed and tile not in self.arrays and self.holds_data(tile):
                needed.add(tile.source)
                waiting += tile.source.operands
        return len(needed) <= _WORTH_REPEATING and not any(map(self.is_ordered, needed))

    def is_used_outside(self, value: Value, operations: set[Operation]) -> bool:
        return not operations.issuperset(self._users[value])

    def is_accumulation(self, carry: Operation, block: set[Operation]) -> bool:
        """Returns whether a variable's old value leads only to its new one, so that it can be replaced in place."""
        (new,) = carry.operands
        readers = [user for user in self._users[carry.result] if user in block]
        return readers == [new.source] and self._users[new] == [carry] and new.source is not None and bool(new.shape)

    def block(self, block: list[Operation]) -> list[Step]:
        steps: list[Step] = []
        straight: list[Operation] = []
        everything = set(walk(block))
        for operation in block:
            if operation.blocks:
                steps += _Stages(self, straight, everything).steps()
                steps.append(Control(operation, [self.block(inner) for inner in operation.blocks]))
                straight = []
            else:
                straight.append(operation)
        return steps + _Stages(self, straight, everything).steps()


class _Stages:
    """Builds the plan of one run of operations."""

    def __init__(self, planner: _Planner, operations: list[Operation], block: set[Operation]) -> None:
        self._planner = planner
        self._repeats = not any(operation.blocks for operation in block)  # as an innermost loop's body does
        self._stage: dict[Operation, int] = {}
        self._bare: dict[int, list[Operation]] = collections.defaultdict(list)
        self._loops: dict[int, dict[tuple[int, ...], Loop]] = collections.defaultdict(dict)
        self._ordered: list[Operation] = []
        self._first_computed: dict[Value, Loop] = {}

        late, own = [], set(operations)
        for operation in operations:
            if operation.name == CARRY and not planner.is_accumulation(operation, block):
                self._keep(operation.operands[0])
                late.append(operation)
            else:
                self._place(operation)
                # A broadcast needs no array of its own, since any loop can read its operand's.
                is_computed = operation.result.source is operation and operation.name != "tt.broadcast"
                if is_computed and planner.is_used_outside(operation.result, own):
                    self._keep(operation.result)
        # After every read of the old values. Tiles go first, since they may be made of the scalars.
        last = max(self._stage.values(), default=0)
        for carry in late:
            self._add(carry, last + (1 if carry.result.shape else 2))

    def _ready(self, value: Value) -> int:
        if value.source not in self._stage:
            return 0
        return self._stage[value.source] + (value.source.name == "tt.reduce")

    def _after(self, earlier: Operation, access: Operation) -> int:
        """Returns the first stage in which an access keeps its order with an earlier one."""
        if _memory_of(earlier) is not _memory_of(access) or earlier.name == access.name == "tt.load":
            return 0
        same_lanes = earlier.operands[0] is access.operands[0] or origin_of(earlier) is not origin_of(access)
        if not _loop_shape(earlier) or (_loop_shape(earlier) == _loop_shape(access) and same_lanes):
            return self._stage[earlier]
        return self._stage[earlier] + 1

    def _reads_an_array(self, operation: Operation) -> bool:
        """Returns whether the operation needs its operand's lanes in another order."""
        if operation.name == "tt.broadcast":
            return self._planner.holds_data(operation.operands[0])
        return operation.name in _REORDERINGS

    def _place(self, operation: Operation) -> None:
        planner, result = self._planner, operation.result
        stage = max(map(self._ready, operation.operands), default=0)
        if planner.is_ordered(operation):
            stage = max([stage, *(self._after(earlier, operation) for earlier in self._ordered)])
            self._ordered.append(operation)
        if self._reads_an_array(operation):
            for operand in operation.operands:
                self._keep_array(operand)
            stage += any(planner.arrays.get(operand) is not None for operand in operation.operands)
        if operation.name == "tt.store" and result.shape and not _loop_shape(operation):
            self._keep_array(operation.operands[1])
            stage = max(stage, self._ready(operation.operands[1]) + 1)
        self._stage[operation] = stage

        shape = _loop_shape(operation)
        if result.shape and result.source is operation and (operation.name == "tt.reduce" or not shape):
            planner.arrays[result] = None
        if not shape or operation.name in ("tt.reduce", ASSIGN, CARRY) or planner.is_ordered(operation):
            self._add(operation, stage)

    def _add(self, operation: Operation, stage: int) -> Loop | None:
        shape = _loop_shape(operation)
        if not shape:
            self._bare[stage].append(operation)
            return None
        loop = self._loops[stage].setdefault(shape, Loop(shape))
        loop.effects.append(operation)
        return loop

    def _keep(self, value: Value) -> None:
        if self._planner.holds_data(value):
            self._keep_array(value)

    def _keep_array(self, value: Value) -> None:
        if value not in self._planner.arrays:
            self._planner.arrays[value] = self._add(Operation(KEEP, [value], value), self._ready(value))

    def _provide(self, value: Value, loop: Loop, seen: set[Value]) -> None:
        """Makes a tile available to the loop."""
        arrays = self._planner.arrays
        if value in seen or value.source is None or not self._planner.holds_data(value):
            return
        seen.add(value)
        if arrays.get(value, loop) is not loop:
            return
        first = self._first_computed.setdefault(value, loop)
        if first is not loop and value not in arrays and not self._planner.is_cheap(value):
            arrays[value] = first
            first.effects.append(Operation(KEEP, [value], value))
            return
        for operand in value.source.operands:
            self._provide(operand, loop, seen)

    def _share_prefetching(self, loops: list[Loop]) -> None:
        # Triton has moved the addresses that do not change out of the loop.
        moving = [
            access
            for access in self._stage
            if access.name in _ACCESSES
            and access.operands[0].source in self._stage
            and not self._ready(access.operands[0])
        ]
        for loop in loops:
            passes = [other for other in loops if other.shape == loop.shape]
            loop.pass_number, loop.passes = passes.index(loop), len(passes)
            loop.prefetched = [access for access in moving if _prefetching_shape(access) == loop.shape]

    def steps(self) -> list[Step]:
        steps: list[Step] = []
        for stage in sorted({*self._bare, *self._loops}):
            steps += self._bare[stage]
            for loop in self._loops[stage].values():
                seen: set[Value] = set()
                for effect in loop.effects:
                    for value in [effect.result] if effect.name == "tt.load" else effect.operands:
                        self._provide(value, loop, seen)
                steps.append(loop)
        if self._repeats:
            self._share_prefetching([step for step in steps if isinstance(step, Loop)])
        return steps


def plan(function: Function) -> Plan:
    planner = _Planner(function)
    return Plan(planner.block(function.body), planner.arrays)
