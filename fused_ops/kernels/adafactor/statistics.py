"""Updates the second moments, and sums the squares of the update and of the weights, in a fixed order.

The update of an element is g * sqrt(mean / (x * y)), where x and y are its two second moments, and mean is that of its
matrix's rows. The ys come first. One more pass over the gradient then gives both the xs and the update's squares.
`terms` has two halves, for the update and for the weights, and so has `partials`.
"""

import triton
import triton.language as tl

from fused_ops.kernels.adafactor import pieces
from fused_ops.kernels.lists import walk
from fused_ops.kernels.rounding import widen
from fused_ops.kernels.steps import shared
from fused_ops.kernels.sums import add, add_up

_COUNTS = ["entries", "count", "search_steps", "tasks", "bands", "term_count"]
_RUN = tl.constexpr(32)  # tiles, which are few enough to add up plainly


@triton.jit
def _load(pointer, offsets, mask):
    return widen(tl.load(pointer + offsets, mask, other=0.0))


@triton.jit
def _updated(moments, offsets, mask, squares, count, rate, eps):
    new = (1.0 - rate) * _load(moments, offsets, mask) + rate * (squares * (1.0 / count.to(tl.float32)) + eps)
    tl.store(moments + offsets, new, mask)
    return new


@triton.jit(do_not_specialize=_COUNTS[:4])
def tiled_ys(
    manifest, table, group_floats, group_integers, squares, tensor_norms, grad_scale, found_inf,
    entries, count, search_steps, tasks, max_norm, GRADS: tl.constexpr, STEPS: tl.constexpr, STEPS_AT: tl.constexpr,
    LISTS: tl.constexpr, PATHS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):
    """A task is a strip of LANES columns, all the way down a matrix."""
    proceed, clip = shared.decide(squares, found_inf, max_norm)
    for task in range(tl.program_id(0), tasks * proceed, tl.num_programs(0)):
        piece, number = pieces.locate(table, count, search_steps, task, pieces.FIRST_STRIP)
        entry = pieces.entry_of(piece, manifest, entries, LISTS)
        factor, rate, eps = pieces.second_moment_settings(entry, group_floats, group_integers, clip, grad_scale,
                                                          tensor_norms, STEPS_AT, STEPS)
        height, strips = pieces.size(piece, pieces.X), (pieces.size(piece, pieces.Y) + (LANES - 1)) // LANES
        column = (number % strips).to(tl.int32) * LANES
        start, _, ys = pieces.places(piece, entry, number // strips, 0)
        lanes = tl.arange(0, LANES)
        for path in tl.static_range(PATHS):
            width, stride = pieces.on_path(piece, entry, path, PATHS)
            if width > 0:
                rows = tl.arange(0, ROWS // 8 if path + 1 < PATHS else ROWS)[:, None]  # few, to need few registers
                total = tl.zeros((LANES,), tl.float32)
                lost = total
                for first in range(0, height, _RUN * rows.shape[0]):
                    sums = tl.zeros((rows.shape[0], LANES), tl.float32)
                    for row in range(first, tl.minimum(first + _RUN * rows.shape[0], height), rows.shape[0]):
                        grads = walk.address(entry, 1, GRADS, start + tl.cast(row, tl.int64) * stride + column, path)
                        mask = (rows < height - row) & (lanes[None, :] < width - column)
                        g = _load(grads, rows * stride + lanes[None, :], mask) * factor
                        sums += g * g
                    total, lost = add(total, lost, tl.sum(sums, 0))
                _y = _updated(ys + column, lanes, lanes < width - column, total, height, rate, eps)


@triton.jit(do_not_specialize=_COUNTS[:4])
def tiled_xs(
    manifest, table, group_floats, group_integers, squares, tensor_norms, grad_scale, found_inf, partials,
    entries, count, search_steps, tasks, max_norm, PARAMS: tl.constexpr, GRADS: tl.constexpr, STEPS: tl.constexpr,
    STEPS_AT: tl.constexpr, COMPENSATIONS: tl.constexpr, COMPENSATIONS_AT: tl.constexpr,
    LISTS: tl.constexpr, PATHS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):
    """A task is a band of ROWS rows, all the way across a matrix. PARAMS is None if the weights need no sum."""
    proceed, clip = shared.decide(squares, found_inf, max_norm)
    for task in range(tl.program_id(0), tasks * proceed, tl.num_programs(0)):
        piece, number = pieces.locate(table, count, search_steps, task, pieces.FIRST_BAND)
        entry = pieces.entry_of(piece, manifest, entries, LISTS)
        factor, rate, eps = pieces.second_moment_settings(entry, group_floats, group_integers, clip, grad_scale,
                                                          tensor_norms, STEPS_AT, STEPS)
        height = pieces.size(piece, pieces.X)
        bands = (height + (ROWS - 1)) // ROWS
        row = (number % bands).to(tl.int32) * ROWS
        start, xs, ys = pieces.places(piece, entry, number // bands, 0)
        rows = tl.arange(0, ROWS)
        for path in tl.static_range(PATHS):
            width, stride = pieces.on_path(piece, entry, path, PATHS)
            if width > 0:
                first = start + tl.cast(row, tl.int64) * stride
                lanes = tl.arange(0, LANES // 8 if path + 1 < PATHS else LANES)
                offsets = rows[:, None] * stride + lanes[None, :]
                sums = tl.zeros((ROWS,), tl.float32)
                sums_over_ys, weight_sums = sums, sums
                lost, lost_over_ys, weights_lost = sums, sums, sums
                for column in range(0, width, lanes.shape[0]):
                    mask = (rows[:, None] < height - row) & (lanes[None, :] < width - column)
                    y = _load(ys + column, lanes, lanes < width - column)
                    inverse = 1.0 / tl.where(pieces.are_below(width - column, lanes.shape[0]), y, 1.0)
                    g = _load(walk.address(entry, 1, GRADS, first + column, path), offsets, mask) * factor
                    sums, lost = add(sums, lost, tl.sum(g * g, 1))
                    sums_over_ys, lost_over_ys = add(sums_over_ys, lost_over_ys, tl.sum(g * g * inverse[None, :], 1))
                    if PARAMS is not None:
                        p = _load(walk.address(entry, 0, PARAMS, first + column, path), offsets, mask)
                        if COMPENSATIONS is not None:
                            end = (width - column) * walk.present(entry, COMPENSATIONS_AT)
                            rests = walk.address(entry, COMPENSATIONS_AT, COMPENSATIONS, first + column, path)
                            p += _load(rests, offsets, (rows[:, None] < height - row) & (lanes[None, :] < end))
                        weight_sums, weights_lost = add(weight_sums, weights_lost, tl.sum(p * p, 1))
                x = _updated(xs + row, rows, rows < height - row, sums, width, rate, eps)
                is_a_row = pieces.are_below(height - row, ROWS)
                tl.store(partials + task, tl.sum(sums_over_ys / tl.where(is_a_row, x, 1.0), 0))
                if PARAMS is not None:
                    tl.store(partials + tasks + task, tl.sum(weight_sums, 0))


@triton.jit(do_not_specialize=_COUNTS)
def tiled_totals(
    manifest, table, squares, found_inf, partials, means, terms, entries, count, search_steps, tasks, bands, term_count,
    SUMS_WEIGHTS: tl.constexpr, LISTS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):
    """A task is a matrix. ROWS is that of `tiled_xs`, which had `bands` tasks."""
    proceed, _ = shared.decide(squares, found_inf, 1.0)
    for task in range(tl.program_id(0), tasks * proceed, tl.num_programs(0)):
        piece, number = pieces.locate(table, count, search_steps, task, pieces.FIRST_MATRIX)
        _start, xs, ys = pieces.places(piece, pieces.entry_of(piece, manifest, entries, LISTS), number, 0)
        height, ys_are_rows = pieces.size(piece, pieces.X), pieces.size(piece, pieces.YS_ARE_ROWS)
        of_xs, of_ys = height * (1 - ys_are_rows), pieces.size(piece, pieces.Y) * ys_are_rows
        mean = (add_up(xs, of_xs, 1.0, LANES) + add_up(ys, of_ys, 1.0, LANES)) / (of_xs + of_ys).to(tl.float32)
        tl.store(means + task, mean)
        own_bands = (height + (ROWS - 1)) // ROWS
        own = partials + (tl.load(piece + pieces.FIRST_BAND) + number * own_bands)
        term = terms + (tl.load(piece + pieces.FIRST_TERM) + number)
        tl.store(term, add_up(own, own_bands, mean, LANES))
        if SUMS_WEIGHTS:
            tl.store(term + term_count, add_up(own + bands, own_bands, 1.0, LANES))


@triton.jit(do_not_specialize=[*_COUNTS[:4], "term_count"])
def stacked(
    manifest, table, group_floats, group_integers, squares, tensor_norms, grad_scale, found_inf, terms,
    entries, count, search_steps, tasks, term_count, max_norm, PARAMS: tl.constexpr, GRADS: tl.constexpr,
    STEPS: tl.constexpr, STEPS_AT: tl.constexpr, COMPENSATIONS: tl.constexpr, COMPENSATIONS_AT: tl.constexpr,
    LISTS: tl.constexpr, STRIDED: tl.constexpr, LANES: tl.constexpr,
):
    """A task is a block of LANES matrices. Unless STRIDED, they and their second moments lie side by side."""
    proceed, clip = shared.decide(squares, found_inf, max_norm)
    for task in range(tl.program_id(0), tasks * proceed, tl.num_programs(0)):
        piece, number = pieces.locate(table, count, search_steps, task, pieces.FIRST_UPDATE)
        entry = pieces.entry_of(piece, manifest, entries, LISTS)
        factor, rate, eps = pieces.second_moment_settings(entry, group_floats, group_integers, clip, grad_scale,
                                                          tensor_norms, STEPS_AT, STEPS)
        start, xs, ys, matrices = pieces.block_of_lanes(piece, entry, number, LANES)
        height, width = pieces.size(piece, pieces.X), pieces.size(piece, pieces.Y)
        has_ys = pieces.size(piece, pieces.HAS_YS)
        x_stride, y_stride = tl.load(piece + pieces.X_STRIDE), tl.load(piece + pieces.Y_STRIDE)
        offsets = pieces.lane_offsets(piece, 0, LANES, STRIDED)
        x_offsets = pieces.lane_offsets(piece, 1, LANES, STRIDED)
        y_offsets = pieces.lane_offsets(piece, 2, LANES, STRIDED)
        lanes, zeros = tl.arange(0, LANES), tl.zeros((LANES,), tl.float32)
        mask = lanes < matrices

        for column in range(0, width * has_ys):
            sums, lost = zeros, zeros
            for row in range(0, height):
                g = _load(walk.address(entry, 1, GRADS, start + row * x_stride + column * y_stride, 0), offsets, mask)
                sums, lost = add(sums, lost, (g * factor) * (g * factor))
            _updated(ys + column, y_offsets, mask, sums, height, rate, eps)
        tl.debug_barrier()

        x_total, update_squares, weight_squares = zeros, zeros, zeros
        x_lost, update_lost, weights_lost = zeros, zeros, zeros
        for row in range(0, height):
            sums, lost, sums_over_ys, lost_over_ys = zeros, zeros, zeros, zeros
            for column in range(0, width):
                at = start + row * x_stride + column * y_stride
                g = _load(walk.address(entry, 1, GRADS, at, 0), offsets, mask) * factor
                y = _load(ys + column, y_offsets, lanes < matrices * has_ys) + (1 - has_ys).to(tl.float32)
                sums, lost = add(sums, lost, g * g)
                sums_over_ys, lost_over_ys = add(sums_over_ys, lost_over_ys, g * g / y)
                if PARAMS is not None:
                    p = _load(walk.address(entry, 0, PARAMS, at, 0), offsets, mask)
                    if COMPENSATIONS is not None:
                        end = matrices * walk.present(entry, COMPENSATIONS_AT)
                        p += _load(walk.address(entry, COMPENSATIONS_AT, COMPENSATIONS, at, 0), offsets, lanes < end)
                    weight_squares, weights_lost = add(weight_squares, weights_lost, p * p)
            x = _updated(xs + row, x_offsets, mask, sums, width, rate, eps)
            x_total, x_lost = add(x_total, x_lost, x)
            update_squares, update_lost = add(update_squares, update_lost, sums_over_ys / x)

        mean = x_total * (has_ys.to(tl.float32) / height.to(tl.float32)) + (1 - has_ys).to(tl.float32)
        term = terms + (tl.load(piece + pieces.FIRST_TERM) + number)
        tl.store(term, tl.sum(tl.where(pieces.are_below(matrices, LANES), update_squares * mean, 0.0), 0))
        if PARAMS is not None:
            tl.store(term + term_count, tl.sum(weight_squares, 0))
