"""The block config that a problem gets when no table has one."""

from fused_ops.runtime.targets import Target
from fused_ops.runtime.tiling import FAMILIES, Problem, for_backend, power_of_two_above, power_of_two_below


def cover(width: int) -> int:
    """The narrowest tile of one or two power-of-two pieces that holds a row."""
    if width <= 256:
        return max(16, power_of_two_above(width))
    head = power_of_two_below(width)
    return head if head == width else head + max(64, power_of_two_above(width - head))


def _column_block(width: int, widest: int) -> int:
    """The widest block that wastes at most a twentieth of its lanes."""
    block = min(widest, max(16, power_of_two_above(width)))
    while block > 64 and -width % block > width / 20:
        block //= 2
    return block


def _clamp(value: int, least: int, greatest: int) -> int:
    return max(least, min(value, greatest))


def _gpu_rows(problem: Problem, target: Target) -> dict[str, int]:
    batch, seq, width = problem.shape
    backward = problem.kernel.endswith("backward")
    is_norm = FAMILIES[problem.kernel] == "norm"
    heavy = problem.reads + problem.writes + 4 * problem.vectors > 32
    widest = (4096 if heavy else 8192) if backward else (8192 if heavy else 16384)
    threads, looping = 256, problem.transposed or (is_norm and cover(width) > widest)
    if looping:
        block_h, rows = (64, 32) if backward or problem.transposed else (2048, 1)
    elif is_norm:
        block_h = cover(width)
        head = power_of_two_below(block_h)
        # A thread holds one or two 128-bit vectors of the row's head.
        crowded = backward and block_h * problem.vectors > 5 * 5120  # 512 threads get only 128 registers each
        threads = _clamp(head // (8 if backward or heavy else 16), 64, 256 if crowded else 512)
        rows = max(1, threads * 8 // head)
    else:
        block_h = _column_block(width, 256)
        rows = 2048 // block_h
    config = {
        "block_h": block_h,
        "block_rows": rows,
        "rows_per_program": rows,
        "programs_per_core": 0,
        "hold_modulation": False,
        "num_warps": threads // target.warp_size,
        "num_stages": 1,
        "evict_first": False,
    }
    if backward and not looping:
        # Every program writes a row of partial sums, so there are few of them, and they prefetch instead.
        fits_128_registers = problem.vectors <= 3 and problem.reads <= 12
        resident = max(1, (512 if fits_128_registers else 256) // threads) if is_norm else 3
        config["rows_per_program"] = max(rows, 8)
        config["programs_per_core"] = _clamp(batch * seq // (16 * target.cores), 1, resident) if is_norm else resident
        config["hold_modulation"] = True
        if not target.is_amd:
            room = target.buffer_bytes * 3 // 4 // resident
            config["num_stages"] = 1 + min(2, room // (rows * block_h * problem.reads))
    return config


def _ascend_room(problem: Problem, target: Target) -> int:
    """Tile elements that fit the unified buffer. The costs are upper bounds, which `fused-ops audit` tests."""
    streamed = 2 * (problem.reads + problem.writes)  # double buffered
    return target.buffer_bytes // (streamed + 8 * problem.vectors + 32)


def _ascend_rows(problem: Problem, target: Target) -> dict[str, int]:
    width, room = problem.shape[2], _ascend_room(problem, target)
    tile = power_of_two_below(room)
    if FAMILIES[problem.kernel] == "pointwise":
        block_h = _column_block(width, min(512, tile))
    elif cover(width) <= room:
        block_h = cover(width)
    else:
        block_h = tile // 32 if problem.kernel.endswith("backward") else tile // 8
    # Per-row values pad to 32 bytes each, which `room` does not count.
    rows = min(32, power_of_two_below(room // block_h))
    return {"block_h": block_h, "block_rows": rows, "rows_per_program": rows, "hold_modulation": True}


def _interpreter_rows(problem: Problem) -> dict[str, int]:
    _, seq, width = problem.shape
    block_h = _clamp(power_of_two_above(width), 8, 2**14)
    rows = min(power_of_two_above(seq), 2**17 // block_h, 4096)
    return {"block_h": block_h, "block_rows": rows, "rows_per_program": rows, "hold_modulation": True}


def _sums(problem: Problem, target: Target) -> dict[str, int]:
    _, terms, width = problem.shape
    if target.backend == "gpu":
        return {"block_rows": 8, "block_h": 256} if terms <= 32 else {"block_rows": 64, "block_h": 32}
    if target.backend == "ascend":
        return {"block_rows": 16, "block_h": 128}
    return {"block_rows": min(power_of_two_above(terms), 32), "block_h": _clamp(power_of_two_above(width), 8, 2**13)}


def _lists(problem: Problem, target: Target) -> dict[str, int]:
    if target.backend == "gpu":
        return {"block": 32 * target.warp_size, "blocks_per_program": 8, "evict_first": False}
    if target.backend == "ascend":
        return {"block": power_of_two_below(_ascend_room(problem, target)), "blocks_per_program": 16}
    tensors, elements = problem.shape
    return {"block": _clamp(power_of_two_above(2 * elements // tensors), 1024, 2**16), "blocks_per_program": 16}


def _fixed(problem: Problem, target: Target) -> dict[str, int]:
    """These set the order in which the gradient norm is summed, so they depend on nothing but the backend."""
    if problem.kernel == "adam_advance":
        return {"num_warps": 1}
    block = 2**15 if target.backend == "interpreter" else 4096
    return {"block": block, "blocks_per_program": 2**15 // block, "num_warps": 256 // target.warp_size}


def heuristic(problem: Problem, target: Target) -> dict[str, int]:
    family = FAMILIES[problem.kernel]
    if family == "sums":
        config = _sums(problem, target)
    elif family == "list":
        config = _lists(problem, target)
    elif family == "fixed":
        config = _fixed(problem, target)
    elif target.backend == "gpu":
        config = _gpu_rows(problem, target)
    elif target.backend == "ascend":
        config = _ascend_rows(problem, target)
    else:
        config = _interpreter_rows(problem)
    defaults = {
        "programs_per_core": int(target.backend == "ascend"),
        "num_warps": 4,
        "multibuffer": not target.is_ascend_950,  # as in Triton-Ascend
    }
    return for_backend(defaults | config, target.backend)
