"""What a kernel prefetches. It changes no result, so no other test would notice a wrong address."""

import subprocess

import pytest
import torch
import triton
import triton.language as tl

from fused_ops.backends.cpu import working_launcher
from fused_ops.backends.cpu.compiled import translate
from fused_ops.backends.cpu.toolchain import FOLDER, Options
from fused_ops.backends.cpu.trace import variant_of

SIDE, TILES, STRIDE = 64, 4, 1000

PRINTING = f"""
#include "vectors.h"
#include <stdio.h>
static float source[{(TILES + 1) * SIDE * STRIDE}], destination[{SIDE * STRIDE}];
#undef PREFETCH
#undef PREFETCH_OUTPUT
#define PREFETCH(pointer, lanes) for (int lane = 0; lane < lanes; lane++) printf("%td ", (pointer) + lane - source)
#define PREFETCH_OUTPUT(pointer, lanes)
"""
MAIN = "static Scratch scratch; int main(void) { run_program(&(Arguments){source, destination}, &scratch, 0, 1); }"


@triton.jit
def doubled(x, y, ROW: tl.constexpr, LANE: tl.constexpr, SIDE: tl.constexpr, TILES: tl.constexpr):
    rows = tl.arange(0, SIDE)[:, None]
    for first in range(0, TILES * SIDE, SIDE):
        lanes = first + tl.arange(0, SIDE)[None, :]
        tl.store(y + rows * (TILES * SIDE) + lanes, 2 * tl.load(x + rows * ROW + lanes * LANE))


@pytest.mark.parametrize(("row", "lane"), [(STRIDE, 1), (1, STRIDE)], ids=["contiguous", "transposed"])
def test_once_the_step_is_known_each_tile_prefetches_the_next(row, lane, tmp_path):
    variant = variant_of(doubled, [torch.float32] * 2, {"ROW": row, "LANE": lane, "SIDE": SIDE, "TILES": TILES})
    source = translate(variant).replace('#include "vectors.h"', PRINTING) + MAIN
    toolchain, program = working_launcher().toolchain, tmp_path / "kernel"
    build = [*toolchain.command, *toolchain.flags(Options()), f"-I{FOLDER}", "-xc", "-", "-lm", "-o", program]
    subprocess.run(build, input=source, text=True, check=True)
    fetched = torch.tensor([int(word) for word in subprocess.check_output(program).split()]).view(TILES, -1)

    one_tile = (torch.arange(SIDE)[:, None] * row + torch.arange(SIDE) * lane).flatten().sort().values
    for tile in range(1, TILES):
        assert torch.equal(fetched[tile].sort().values, one_tile + (tile + 1) * SIDE * lane)
