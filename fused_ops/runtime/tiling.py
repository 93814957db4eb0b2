"""Block configs: the kernels that have one, its parameters, and the values that are possible."""

from collections.abc import Mapping
from typing import NamedTuple

from fused_ops.errors import ArgumentError
from fused_ops.runtime.targets import Target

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
_COMMON = {"programs_per_core", "num_warps", "multibuffer"}
_PARAMETERS = {
    "norm": _ROW_PARAMETERS | _COMMON,
    "pointwise": _ROW_PARAMETERS | _COMMON,
    "sums": {"block_h", "block_rows"} | _COMMON,
    "list": {"block", "blocks_per_program", "evict_first"} | _COMMON,
}
_ONLY_ON = {"num_warps": "gpu", "num_stages": "gpu", "evict_first": "gpu", "multibuffer": "ascend"}
_SWITCHES = ("hold_modulation", "evict_first", "multibuffer")
_MAX_TILE = 2**20  # Triton's limit
# Parameter -> (least, greatest, most set bits)
_RANGES = {
    "block_h": (8, _MAX_TILE, 2),
    "block_rows": (1, 4096, 1),
    "rows_per_program": (1, 2**20, 20),
    "programs_per_core": (0, 1024, 10),
    "block": (8, _MAX_TILE, 1),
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


def tile_elements(config: Config) -> int:
    return config["block"] if "block" in config else config["block_h"] * config["block_rows"]


def for_backend(values: Config, backend: str) -> dict[str, int]:
    return {name: value for name, value in values.items() if _ONLY_ON.get(name, backend) == backend}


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


def config_fault(kernel: str, config: Config, target: Target) -> str | None:
    """Why this complete config cannot run on the target, if it cannot."""
    family = FAMILIES.get(kernel, "fixed")
    if family == "fixed":
        return "no kernel of that name has a block config"
    for name, value in config.items():
        if fault := _value_fault(family, name, value):
            return fault
    if missing := set(for_backend(dict.fromkeys(_PARAMETERS[family], 0), target.backend)) - set(config):
        return f"it lacks {', '.join(sorted(missing))}"
    limit = _MAX_TILE
    if target.backend == "gpu":
        threads = config["num_warps"] * target.warp_size
        if threads > 1024:
            return f"{threads} threads are more than a program can have"
        limit = threads * 256
    elif target.backend == "ascend":
        limit = target.buffer_bytes // 8
    if tile_elements(config) > limit:
        return f"a tile of {tile_elements(config)} elements is more than the {limit} that can fit"
    return None


def buffer_fault(problem: Problem, config: Config, target: Target) -> str | None:
    """Why the problem's tiles cannot be buffered under this config, if they cannot."""
    if target.backend == "gpu":
        needed = (config.get("num_stages", 1) - 1) * tile_elements(config) * problem.reads
    elif target.backend == "ascend":
        needed = tile_elements(config) * (problem.reads + problem.writes) * (1 + config["multibuffer"])
    else:
        return None
    if needed > target.buffer_bytes:
        return f"its tiles need {needed} bytes on chip, and there are {target.buffer_bytes}"
    return None


def grid_size(units: int, config: Config, target: Target) -> int:
    """Kernels loop over their units of work, so any grid is right. `programs_per_core` 0 means one program a unit."""
    return max(1, min(units, config["programs_per_core"] * target.cores or units, target.max_grid))
