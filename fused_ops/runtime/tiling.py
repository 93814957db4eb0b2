"""Block configs: the kernels that have one, its parameters, and the values that are possible."""

import math
from collections.abc import Mapping, Set
from typing import NamedTuple

from fused_ops.errors import ArgumentError

Config = Mapping[str, int]


class Problem(NamedTuple):
    """The work of one launch, as far as the choice of a config depends on it."""

    kernel: str
    variant: str  # the dtypes and options that change the code
    shape: tuple[int, ...]  # rows: (B, S, H). column_sums: (groups, terms, width). Lists: (tensors, elements)
    reads: int = 0  # bytes read per element of the large operands
    writes: int = 0
    vectors: int = 0  # float32 values held per column: modulation and column sums
    transposed: bool = False

    @property
    def elements(self) -> int:
        return math.prod(self.shape) if len(self.shape) == 3 else self.shape[-1]


NORM_OPS = ("ada_layer_norm", "ada_rms_norm", "gated_residual_ada_layer_norm", "gated_residual_ada_rms_norm")
POINTWISE_OPS = ("modulate", "gated_residual")

# Kernel name -> family. A family shares its parameters, its heuristic and its search space.
FAMILIES = {
    **{f"{op}_{direction}": "norm" for op in NORM_OPS for direction in ("forward", "backward")},
    **{f"{op}_{direction}": "pointwise" for op in POINTWISE_OPS for direction in ("forward", "backward")},
    "column_sums": "sums",
    "foreach_addcmul": "list",
    "accumulate": "list",
    "adam_update": "list",
    "adam_advance": "fixed",
    "chunk_squares": "fixed",
    "total_squares": "fixed",
}

_ROW_PARAMETERS = {"block_h", "block_rows", "rows_per_program", "hold_modulation", "num_stages", "evict_first"}
_COMMON = {"programs_per_core", "num_warps", "multibuffer", "prefetch"}
_PARAMETERS = {
    "norm": _ROW_PARAMETERS | _COMMON,
    "pointwise": _ROW_PARAMETERS | _COMMON,
    "sums": {"block_h", "block_rows"} | _COMMON,
    "list": {"block", "blocks_per_program", "evict_first"} | _COMMON,
}
_ON_SOME_BACKENDS = {"num_warps", "num_stages", "evict_first", "multibuffer", "prefetch"}
_SWITCHES = ("hold_modulation", "evict_first", "multibuffer", "prefetch")
MAX_TILE = 2**20  # Triton's limit
# Parameter -> (least, greatest, most set bits)
_RANGES = {
    "block_h": (8, MAX_TILE, 2),
    "block_rows": (1, 4096, 1),
    "rows_per_program": (1, 2**20, 20),
    "programs_per_core": (0, 1024, 10),
    "block": (8, MAX_TILE, 1),
    "blocks_per_program": (1, 1024, 10),
    "num_warps": (1, 32, 1),
    "num_stages": (1, 8, 3),
}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def power_of_two_below(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def clamp(value: int, least: int, greatest: int) -> int:
    return max(least, min(value, greatest))


def cover(width: int) -> int:
    """The narrowest tile of one or two power-of-two pieces that holds a row."""
    if width <= 256:
        return max(16, power_of_two_above(width))
    head = power_of_two_below(width)
    return head if head == width else head + max(64, power_of_two_above(width - head))


def column_block(width: int, widest: int) -> int:
    """The widest block that wastes at most a twentieth of its lanes."""
    block = min(widest, max(16, power_of_two_above(width)))
    while block > 64 and -width % block > width / 20:
        block //= 2
    return block


def may_contract(problem: Problem) -> bool:
    """Whether a * b + c may be rounded once. Optimizer results would then depend on the config, and replicas drift."""
    return FAMILIES[problem.kernel] in ("norm", "pointwise")


def tile_elements(config: Config) -> int:
    return config["block"] if "block" in config else config["block_h"] * config["block_rows"]


def for_backend(values: Config, own_parameters: Set[str]) -> dict[str, int]:
    """Without the parameters of other backends."""
    return {name: value for name, value in values.items() if name in own_parameters or name not in _ON_SOME_BACKENDS}


def _value_fault(family: str, name: str, value: object) -> str | None:
    if name not in _PARAMETERS[family]:
        return f"{name} is not a parameter; expected one of {', '.join(sorted(_PARAMETERS[family]))}"
    if name in _SWITCHES:
        return None if isinstance(value, int) and value in (0, 1) else f"{name} is {value!r}; expected true or false"
    least, greatest, bits = _RANGES[name]
    if name == "block_h" and family != "norm":
        bits = 1
    if type(value) is not int or not least <= value <= greatest or value.bit_count() > bits:
        kind = {1: "a power of two", 2: "a power of two, or a sum of two,"}.get(bits, "an integer")
        return f"{name} is {value!r}; expected {kind} from {least} to {greatest}"
    if name == "block_h" and value % 8:
        return f"block_h is {value}; expected a multiple of 8"
    return None


def check_override(kernel: str, values: Mapping[str, object]) -> None:
    if FAMILIES.get(kernel, "fixed") == "fixed":
        tunable = ", ".join(name for name, family in FAMILIES.items() if family != "fixed")
        raise ArgumentError(f"{kernel!r} is not a kernel with a block config; expected one of {tunable}")
    for name, value in values.items():
        if fault := _value_fault(FAMILIES[kernel], name, value):
            raise ArgumentError(f"{kernel}: {fault}")


def parameter_fault(kernel: str, config: Config, own_parameters: Set[str]) -> str | None:
    """Why this is not a complete config of the kernel, for a backend with those parameters of its own."""
    family = FAMILIES.get(kernel, "fixed")
    if family == "fixed":
        return "no kernel of that name has a block config"
    for name, value in config.items():
        if fault := _value_fault(family, name, value):
            return fault
    if missing := _PARAMETERS[family] - (_ON_SOME_BACKENDS - own_parameters) - set(config):
        return f"it lacks {', '.join(sorted(missing))}"
    return None
