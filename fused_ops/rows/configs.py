"""The row kernels' block configs, and what their choice depends on."""

import dataclasses
from collections.abc import Sequence

from fused_ops.backends.base import Backend
from fused_ops.backends.config import MAX_TILE, Config, Range, Switch, parameter
from fused_ops.runtime.specs import Problem
from fused_ops.sizes import ceil_div, power_of_two_above, power_of_two_below


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileConfig(Config):
    block_h: int = parameter(Range(8, MAX_TILE, powers_of_two=1))
    block_rows: int = parameter(Range(1, 2**16, powers_of_two=1))

    @property
    def tile_elements(self) -> int:
        return self.block_h * self.block_rows

    @property
    def head(self) -> int:
        """Returns the wider piece of a tile of two."""
        return power_of_two_below(self.block_h)

    def describe_tile(self) -> str:
        return f"{self.block_rows}x{self.block_h}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowConfig(TileConfig):
    rows_per_program: int = parameter(Range(1, 2**20))
    hold_modulation: bool = parameter(Switch())  # keeps the broadcast operands on chip from row to row
    num_stages: int = parameter(Range(1, 8), default=1, only_on="gpu")
    evict_first: bool = parameter(Switch(), default=False, only_on="gpu")

    @property
    def tiles_ahead(self) -> int:
        return self.num_stages - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormConfig(RowConfig):
    """A norm can hold its row as two pieces."""

    block_h: int = parameter(Range(8, MAX_TILE, powers_of_two=2, multiple_of=8))
    sum_by_thread: bool = parameter(Switch(), default=False, only_on="gpu", is_optional=True)


def _is_near(width: int, tuned_width: int) -> bool:
    return tuned_width / 2 < width < tuned_width * 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowProblem(Problem):
    batch: int
    seq: int
    width: int
    itemsize: int  # of x
    vectors: int  # float32 values held for each column: modulation and column sums
    partial_sums: int = 0  # gradients for which each part of a sample writes a float32 row
    reloaded_bytes: int = 0  # for each column, of the small operands that a backward does not hold between rows
    transposed: bool  # a stream is laid out otherwise than the result
    writes_transposed: bool = False
    is_norm: bool
    is_backward: bool  # of an operator that may sum its gradients over rows, so that its programs are few

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.seq, self.width

    @property
    def elements(self) -> int:
        return self.batch * self.seq * self.width

    @property
    def config_type(self) -> type[RowConfig]:
        return NormConfig if self.is_norm else RowConfig

    def loops_over_h(self, config: RowConfig) -> bool:
        if self.writes_transposed:
            return False
        return self.transposed or (self.is_norm and config.block_h < self.width)

    def column_blocks(self, config: RowConfig) -> int:
        """Returns the number of tiles that lie side by side in a row."""
        return 1 if self.is_norm and not self.loops_over_h(config) else ceil_div(self.width, config.head)

    def elements_in_a_tile(self, config: RowConfig) -> float:
        return config.block_rows * self.width / self.column_blocks(config)

    def can_borrow(self, config: RowConfig, tuned_shape: Sequence[int], backend: Backend) -> bool:
        tuned_width = tuned_shape[-1]
        if not backend.tiles_suit_nearby_widths:
            return self.width == tuned_width
        stays_on_chip = (config.block_h >= self.width) == (config.block_h >= tuned_width)
        return _is_near(self.width, tuned_width) and (stays_on_chip or not self.is_norm)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SumsProblem(Problem):
    """The sizes are those of the gradient that has the most terms."""

    groups: int
    terms: int
    width: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.groups, self.terms, self.width

    @property
    def elements(self) -> int:
        return self.groups * self.terms * self.width

    def can_borrow(self, config: TileConfig, tuned_shape: Sequence[int], backend: Backend) -> bool:
        return _is_near(self.width, tuned_shape[-1])


def cover(width: int) -> int:
    """Returns the narrowest tile of one or two power-of-two pieces that holds a row."""
    if width <= 256:
        return max(16, power_of_two_above(width))
    head = power_of_two_below(width)
    return head if head == width else head + max(64, power_of_two_above(width - head))


def column_block(width: int, widest: int) -> int:
    """Returns the widest block that wastes at most a twentieth of its lanes."""
    block = min(widest, max(16, power_of_two_above(width)))
    while block > 64 and -width % block > width / 20:
        block //= 2
    return block
