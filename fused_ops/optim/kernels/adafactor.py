"""Adafactor's kernels. `optim.adafactor.pieces` describes their work. Every sum has a fixed order.

The update of an element is g * sqrt(mean / (x * y)), where x and y are its two second moments, and mean is that of its
matrix's rows. The ys come first. One more pass over the gradient then gives both the xs and the update's squares.
`terms` has two halves, for the update and for the weights, and so has `partials`.
"""

import triton
import triton.language as tl

from fused_ops import abi
from fused_ops.kernels import walk
from fused_ops.kernels.rounding import narrow, noise_for, rounded, upper_noise, widen
from fused_ops.kernels.sums import add, add_up
from fused_ops.optim.adafactor.formula import Own
from fused_ops.optim.adafactor.pieces import FIELDS, Piece
from fused_ops.optim.groups import Column
from fused_ops.optim.kernels import shared

ENTRY = tl.constexpr(Piece.ENTRY.value)
HAS_YS = tl.constexpr(Piece.HAS_YS.value)
X = tl.constexpr(Piece.X.value)
Y = tl.constexpr(Piece.Y.value)
X_STRIDE = tl.constexpr(Piece.X_STRIDE.value)
Y_STRIDE = tl.constexpr(Piece.Y_STRIDE.value)
YS_ARE_ROWS = tl.constexpr(Piece.YS_ARE_ROWS.value)
FIRST_TERM = tl.constexpr(Piece.FIRST_TERM.value)
FIRST_STRIP = tl.constexpr(Piece.FIRST_STRIP.value)
FIRST_BAND = tl.constexpr(Piece.FIRST_BAND.value)
FIRST_MATRIX = tl.constexpr(Piece.FIRST_MATRIX.value)
FIRST_UPDATE = tl.constexpr(Piece.FIRST_UPDATE.value)
_XS_LIST = tl.constexpr(Piece.XS_LIST.value)
_YS_LIST = tl.constexpr(Piece.YS_LIST.value)
_OFFSET = tl.constexpr(Piece.OFFSET.value)
_OUTER_STRIDE = tl.constexpr(Piece.OUTER_STRIDE.value)
_LANE_STRIDE = tl.constexpr(Piece.LANE_STRIDE.value)
_LANES = tl.constexpr(Piece.LANES.value)
_IS_ALIGNED = tl.constexpr(Piece.IS_ALIGNED.value)
_FIELDS = tl.constexpr(FIELDS)
_ADDRESSES = tl.constexpr(abi.ADDRESSES)
_ALIGNED = tl.constexpr(abi.ALIGNED)
_EPS = tl.constexpr(int(Column.OWN + Own.EPS))
_DECAY_RATE = tl.constexpr(int(Column.OWN + Own.DECAY_RATE))
_NUMEL = tl.constexpr(abi.NUMEL)
_BETA1 = tl.constexpr(int(Column.OWN + Own.BETA1))
_LEAST_RMS = tl.constexpr(int(Column.OWN + Own.LEAST_RMS))
_CLIP_THRESHOLD = tl.constexpr(int(Column.OWN + Own.CLIP_THRESHOLD))
_SCALE_PARAMETER = tl.constexpr(int(Column.OWN + Own.SCALE_PARAMETER))
_RELATIVE_STEP = tl.constexpr(int(Column.OWN + Own.RELATIVE_STEP))
_WARMUP_INIT = tl.constexpr(int(Column.OWN + Own.WARMUP_INIT))
_COUNTS = ["entries", "count", "search_steps", "tasks"]
_RUN = tl.constexpr(32)  # tiles, which are few enough to add up plainly


# Finding a task in a table of pieces, and its tensors and settings


@triton.jit
def size(piece, FIELD: tl.constexpr):
    return tl.load(piece + FIELD).to(tl.int32)


@triton.jit
def locate(table, count, search_steps, task, FIRST: tl.constexpr):
    """Returns the task's piece, and its number within that (int64)."""
    low = tl.full((), 0, tl.int32)
    high = low + count
    for _ in range(search_steps):
        middle = (low + high) // 2
        started = tl.load(table + (middle * _FIELDS + FIRST)) <= task
        low = tl.where(started, middle, low)
        high = tl.where(started, high, middle)
    piece = table + low * _FIELDS
    return piece, task - tl.load(piece + FIRST)


@triton.jit
def _start(piece, WHICH: tl.constexpr, outer, lane):
    start = tl.load(piece + (_OFFSET + WHICH)) + outer * tl.load(piece + (_OUTER_STRIDE + WHICH))
    return start + lane * tl.load(piece + (_LANE_STRIDE + WHICH))


@triton.jit
def places(piece, entry, outer, lane):
    """Returns where a matrix starts in its parameter, and the addresses of its xs and its ys."""
    xs = tl.load(entry + _ADDRESSES + tl.load(piece + _XS_LIST)).to(tl.pointer_type(tl.float32))
    ys = tl.load(entry + _ADDRESSES + tl.load(piece + _YS_LIST)).to(tl.pointer_type(tl.float32))
    return _start(piece, 0, outer, lane), xs + _start(piece, 1, outer, lane), ys + _start(piece, 2, outer, lane)


@triton.jit
def block_of_lanes(piece, entry, number, LANES: tl.constexpr):
    """Returns `places` for the first matrix of a stacked piece's task, and how many matrices the task has."""
    matrices = tl.load(piece + _LANES)
    blocks = (matrices + (LANES - 1)) // LANES
    lane = number % blocks * LANES
    start, xs, ys = places(piece, entry, number // blocks, lane)
    return start, xs, ys, tl.minimum(matrices - lane, LANES).to(tl.int32)


@triton.jit
def lane_offsets(piece, WHICH: tl.constexpr, LANES: tl.constexpr, STRIDED: tl.constexpr):
    """WHICH is 0 for the parameter, 1 for the xs and 2 for the ys."""
    offsets = tl.arange(0, LANES)
    if STRIDED:
        offsets *= size(piece, _LANE_STRIDE + WHICH)
    return offsets


@triton.jit
def along_y(piece, columns, STRIDED: tl.constexpr):
    """Returns the offsets of columns in a tiled piece."""
    if STRIDED:
        columns *= size(piece, Y_STRIDE)
    return columns


@triton.jit
def on_path(piece, entry, PATH: tl.constexpr, PATHS: tl.constexpr):
    """Returns a tiled piece's width and row stride. The width is zero on the path that is not the piece's own.

    As in `walk.span`, the compiler can see that path 1 has only aligned groups of eight elements.
    """
    width, stride = size(piece, Y), size(piece, X_STRIDE)
    if PATHS > 1:
        is_aligned = size(piece, _IS_ALIGNED) * size(entry, _ALIGNED)
        if PATH == 1:
            width, stride = width // 8 * is_aligned * 8, stride // 8 * 8
        else:
            width *= 1 - is_aligned
    return width, stride


@triton.jit
def are_below(count, LANES: tl.constexpr):
    """The indices are compared as floats: an integer comparison becomes a scalar loop on Ascend."""
    return tl.arange(0, LANES).to(tl.float32) < tl.cast(count, tl.float32)


@triton.jit
def second_moment_settings(entry, group_floats, group_integers, clip, grad_scale, tensor_norms,
                           STEPS_AT: tl.constexpr, STEPS: tl.constexpr):
    """Returns the gradient's factor, the share of a new square in a second moment, and what is added to that square."""
    floats, integers = shared.settings_of(entry, group_floats, group_integers)
    rate = tl.exp(shared.setting(floats, integers, _DECAY_RATE) * tl.log(shared.step_number(entry, STEPS_AT, STEPS, 1)))
    factor = shared.gradient_factor(entry, floats, clip, grad_scale, tensor_norms)
    return factor, rate, shared.setting(floats, integers, _EPS)


@triton.jit
def entry_of(piece, manifest, entries, LISTS: tl.constexpr):
    return walk.entry_at(manifest, entries, size(piece, ENTRY), LISTS)


# The second moments, and the sums of squares


@triton.jit
def _load(pointer, offsets, mask):
    return widen(tl.load(pointer + offsets, mask, other=0.0))


@triton.jit
def _updated(moments, offsets, mask, squares, count, rate, eps):
    new = (1.0 - rate) * _load(moments, offsets, mask) + rate * (squares * (1.0 / count.to(tl.float32)) + eps)
    tl.store(moments + offsets, new, mask)
    return new


@triton.jit(do_not_specialize=_COUNTS)
def tiled_ys(
    manifest, table, group_floats, group_integers, squares, tensor_norms, grad_scale, found_inf,
    entries, count, search_steps, tasks, max_norm, GRADS: tl.constexpr, STEPS: tl.constexpr, STEPS_AT: tl.constexpr,
    LISTS: tl.constexpr, STRIDED: tl.constexpr, PATHS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):
    """A task is a strip of LANES columns, all the way down a matrix."""
    proceed, clip = shared.decide(squares, found_inf, max_norm)
    for task in range(tl.program_id(0), tasks * proceed, tl.num_programs(0)):
        piece, number = locate(table, count, search_steps, task, FIRST_STRIP)
        entry = entry_of(piece, manifest, entries, LISTS)
        factor, rate, eps = second_moment_settings(entry, group_floats, group_integers, clip, grad_scale,
                                                   tensor_norms, STEPS_AT, STEPS)
        height, strips = size(piece, X), (size(piece, Y) + (LANES - 1)) // LANES
        column = (number % strips).to(tl.int32) * LANES
        start, _, ys = places(piece, entry, number // strips, 0)
        start += along_y(piece, column, STRIDED)
        lanes = tl.arange(0, LANES)
        for path in tl.static_range(PATHS):
            width, stride = on_path(piece, entry, path, PATHS)
            if width > 0:
                rows = tl.arange(0, ROWS // 8 if path + 1 < PATHS else ROWS)[:, None]  # few, to need few registers
                total = tl.zeros((LANES,), tl.float32)
                lost = total
                for first in range(0, height, _RUN * rows.shape[0]):
                    sums = tl.zeros((rows.shape[0], LANES), tl.float32)
                    for row in range(first, tl.minimum(first + _RUN * rows.shape[0], height), rows.shape[0]):
                        grads = walk.address(entry, 1, GRADS, start + tl.cast(row, tl.int64) * stride, path)
                        mask = (rows < height - row) & (lanes[None, :] < width - column)
                        g = _load(grads, rows * stride + along_y(piece, lanes, STRIDED)[None, :], mask) * factor
                        sums += g * g
                    total, lost = add(total, lost, tl.sum(sums, 0))
                _y = _updated(ys + column, lanes, lanes < width - column, total, height, rate, eps)


@triton.jit(do_not_specialize=_COUNTS)
def tiled_xs(
    manifest, table, group_floats, group_integers, squares, tensor_norms, grad_scale, found_inf, partials,
    entries, count, search_steps, tasks, max_norm, PARAMS: tl.constexpr, GRADS: tl.constexpr, STEPS: tl.constexpr,
    STEPS_AT: tl.constexpr, COMPENSATIONS: tl.constexpr, COMPENSATIONS_AT: tl.constexpr,
    LISTS: tl.constexpr, STRIDED: tl.constexpr, PATHS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):
    """A task is a band of ROWS rows, all the way across a matrix. PARAMS is None if the weights need no sum."""
    proceed, clip = shared.decide(squares, found_inf, max_norm)
    for task in range(tl.program_id(0), tasks * proceed, tl.num_programs(0)):
        piece, number = locate(table, count, search_steps, task, FIRST_BAND)
        entry = entry_of(piece, manifest, entries, LISTS)
        factor, rate, eps = second_moment_settings(entry, group_floats, group_integers, clip, grad_scale,
                                                   tensor_norms, STEPS_AT, STEPS)
        height = size(piece, X)
        bands = (height + (ROWS - 1)) // ROWS
        row = (number % bands).to(tl.int32) * ROWS
        start, xs, ys = places(piece, entry, number // bands, 0)
        rows = tl.arange(0, ROWS)
        for path in tl.static_range(PATHS):
            width, stride = on_path(piece, entry, path, PATHS)
            if width > 0:
                first = start + tl.cast(row, tl.int64) * stride
                lanes = tl.arange(0, LANES // 8 if path + 1 < PATHS else LANES)
                offsets = rows[:, None] * stride + along_y(piece, lanes, STRIDED)[None, :]
                sums = tl.zeros((ROWS,), tl.float32)
                sums_over_ys, weight_sums = sums, sums
                lost, lost_over_ys, weights_lost = sums, sums, sums
                for column in range(0, width, lanes.shape[0]):
                    mask = (rows[:, None] < height - row) & (lanes[None, :] < width - column)
                    y = _load(ys + column, lanes, lanes < width - column)
                    inverse = 1.0 / tl.where(are_below(width - column, lanes.shape[0]), y, 1.0)
                    at = first + along_y(piece, column, STRIDED)
                    g = _load(walk.address(entry, 1, GRADS, at, path), offsets, mask) * factor
                    sums, lost = add(sums, lost, tl.sum(g * g, 1))
                    sums_over_ys, lost_over_ys = add(sums_over_ys, lost_over_ys, tl.sum(g * g * inverse[None, :], 1))
                    if PARAMS is not None:
                        p = _load(walk.address(entry, 0, PARAMS, at, path), offsets, mask)
                        if COMPENSATIONS is not None:
                            end = (width - column) * walk.present(entry, COMPENSATIONS_AT)
                            rests = walk.address(entry, COMPENSATIONS_AT, COMPENSATIONS, at, path)
                            p += _load(rests, offsets, (rows[:, None] < height - row) & (lanes[None, :] < end))
                        weight_sums, weights_lost = add(weight_sums, weights_lost, tl.sum(p * p, 1))
                x = _updated(xs + row, rows, rows < height - row, sums, width, rate, eps)
                is_a_row = are_below(height - row, ROWS)
                tl.store(partials + task, tl.sum(sums_over_ys / tl.where(is_a_row, x, 1.0), 0))
                if PARAMS is not None:
                    tl.store(partials + tasks + task, tl.sum(weight_sums, 0))


@triton.jit(do_not_specialize=[*_COUNTS, "bands", "band_rows", "term_count"])
def tiled_totals(
    manifest, table, squares, found_inf, partials, means, terms,
    entries, count, search_steps, tasks, bands, band_rows, term_count,
    SUMS_WEIGHTS: tl.constexpr, LISTS: tl.constexpr, LANES: tl.constexpr,
):
    """A task is a matrix. `tiled_xs` had `bands` tasks, of `band_rows` rows each."""
    proceed, _ = shared.decide(squares, found_inf, 1.0)
    for task in range(tl.program_id(0), tasks * proceed, tl.num_programs(0)):
        piece, number = locate(table, count, search_steps, task, FIRST_MATRIX)
        _first, xs, ys = places(piece, entry_of(piece, manifest, entries, LISTS), number, 0)
        height, ys_are_rows = size(piece, X), size(piece, YS_ARE_ROWS)
        of_xs, of_ys = height * (1 - ys_are_rows), size(piece, Y) * ys_are_rows
        mean = (add_up(xs, of_xs, 1.0, LANES) + add_up(ys, of_ys, 1.0, LANES)) / (of_xs + of_ys).to(tl.float32)
        tl.store(means + task, mean)
        own_bands = (height + (band_rows - 1)) // band_rows
        own = partials + (tl.load(piece + FIRST_BAND) + number * own_bands)
        term = terms + (tl.load(piece + FIRST_TERM) + number)
        tl.store(term, add_up(own, own_bands, mean, LANES))
        if SUMS_WEIGHTS:
            tl.store(term + term_count, add_up(own + bands, own_bands, 1.0, LANES))


@triton.jit(do_not_specialize=[*_COUNTS, "term_count"])
def stacked(
    manifest, table, group_floats, group_integers, squares, tensor_norms, grad_scale, found_inf, terms,
    entries, count, search_steps, tasks, term_count, max_norm, PARAMS: tl.constexpr, GRADS: tl.constexpr,
    STEPS: tl.constexpr, STEPS_AT: tl.constexpr, COMPENSATIONS: tl.constexpr, COMPENSATIONS_AT: tl.constexpr,
    LISTS: tl.constexpr, STRIDED: tl.constexpr, LANES: tl.constexpr,
):
    """A task is a block of LANES matrices. Unless STRIDED, they and their second moments lie side by side."""
    proceed, clip = shared.decide(squares, found_inf, max_norm)
    for task in range(tl.program_id(0), tasks * proceed, tl.num_programs(0)):
        piece, number = locate(table, count, search_steps, task, FIRST_UPDATE)
        entry = entry_of(piece, manifest, entries, LISTS)
        factor, rate, eps = second_moment_settings(entry, group_floats, group_integers, clip, grad_scale,
                                                   tensor_norms, STEPS_AT, STEPS)
        start, xs, ys, matrices = block_of_lanes(piece, entry, number, LANES)
        height, width = size(piece, X), size(piece, Y)
        has_ys = size(piece, HAS_YS)
        x_stride, y_stride = tl.load(piece + X_STRIDE), tl.load(piece + Y_STRIDE)
        offsets = lane_offsets(piece, 0, LANES, STRIDED)
        x_offsets = lane_offsets(piece, 1, LANES, STRIDED)
        y_offsets = lane_offsets(piece, 2, LANES, STRIDED)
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
        term = terms + (tl.load(piece + FIRST_TERM) + number)
        tl.store(term, tl.sum(tl.where(are_below(matrices, LANES), update_squares * mean, 0.0), 0))
        if PARAMS is not None:
            tl.store(term + term_count, tl.sum(weight_squares, 0))


# The size of each parameter's step, and the step


@triton.jit(do_not_specialize=["entries", "term_count"])
def step_sizes(
    manifest, first_terms, group_floats, group_integers, squares, found_inf, terms, sizes, entries, term_count,
    SUMS_WEIGHTS: tl.constexpr, STEPS: tl.constexpr, STEPS_AT: tl.constexpr, RMS_AT: tl.constexpr,
    LISTS: tl.constexpr, LANES: tl.constexpr,
):
    """`sizes` has two halves: what multiplies each parameter's update, and the share of its weights that it keeps."""
    proceed, _ = shared.decide(squares, found_inf, 1.0)
    for index in range(tl.program_id(0), entries * proceed, tl.num_programs(0)):
        entry = walk.entry_at(manifest, entries, index, LISTS)
        floats, integers = shared.settings_of(entry, group_floats, group_integers)
        first = tl.load(first_terms + index)
        count = (tl.load(first_terms + index + 1) - first).to(tl.int32)
        elements = tl.maximum(tl.load(entry + _NUMEL).to(tl.float32), 1.0)
        t = shared.step_number(entry, STEPS_AT, STEPS, 1)
        relative = tl.minimum(tl.where(tl.load(floats + _WARMUP_INIT) != 0, 1e-6 * t, 1e-2), 1.0 / tl.sqrt(t))
        lr = tl.where(tl.load(floats + _RELATIVE_STEP) != 0, relative, shared.setting(floats, integers, shared.LR))
        if SUMS_WEIGHTS:
            rms = tl.sqrt(add_up(terms + term_count + first, count, 1.0, LANES) / elements)
            if tl.load(floats + _SCALE_PARAMETER) != 0:
                tl.store(walk.address(entry, RMS_AT, tl.float32, 0, 0), rms)
                lr *= tl.maximum(rms, shared.setting(floats, integers, _LEAST_RMS))
        excess = tl.sqrt(add_up(terms + first, count, 1.0, LANES) / elements)
        excess /= shared.setting(floats, integers, _CLIP_THRESHOLD)
        tl.store(sizes + index, lr / tl.where(excess < 1.0, 1.0, excess))  # so that NaN stays
        tl.store(sizes + entries + index, 1.0 - lr * shared.setting(floats, integers, shared.WEIGHT_DECAY))


@triton.jit
def _mask(lanes, end, live_rows):
    mask = lanes < end
    if live_rows is not None:
        mask = live_rows & mask
    return mask


@triton.jit
def _step_tile(entry, start, offsets, lanes, end, live_rows, gain, kept, rate1, ema_rate, stochastic, key, index,
               PARAMS: tl.constexpr, GRADS: tl.constexpr, EXP_AVGS: tl.constexpr, EMAS: tl.constexpr,
               COMPENSATIONS: tl.constexpr, EXP_AVGS_AT: tl.constexpr, EMAS_AT: tl.constexpr,
               STOCHASTIC: tl.constexpr, PATH: tl.constexpr):
    """`gain` takes the given gradient to the update. The compensations' column follows that of the averages."""
    mask = _mask(lanes, end, live_rows)
    params = walk.address(entry, 0, PARAMS, start, PATH) + offsets
    p = widen(tl.load(params, mask, other=0.0))
    given_grad = widen(tl.load(walk.address(entry, 1, GRADS, start, PATH) + offsets, mask, other=0.0))
    update = given_grad * gain
    has_compensation = 0 if COMPENSATIONS is None else walk.present(entry, EMAS_AT + 1)
    if COMPENSATIONS is not None:
        compensations = walk.address(entry, EMAS_AT + 1, COMPENSATIONS, start, PATH) + offsets
        compensation_mask = _mask(lanes, end * has_compensation, live_rows)
        p += widen(tl.load(compensations, compensation_mask, other=0.0))
    if EXP_AVGS is not None:  # an entry with no moment has a rate of 1
        exp_avgs = walk.address(entry, EXP_AVGS_AT, EXP_AVGS, start, PATH) + offsets
        moment_mask = _mask(lanes, end * walk.present(entry, EXP_AVGS_AT), live_rows)
        update = (1.0 - rate1) * widen(tl.load(exp_avgs, moment_mask, other=0.0)) + rate1 * update
    if EMAS is not None:
        emas = walk.address(entry, EMAS_AT, EMAS, start, PATH) + offsets
        ema_mask = _mask(lanes, end * walk.present(entry, EMAS_AT), live_rows)
        ema = tl.load(emas, ema_mask, other=0.0)
    p = p * kept - update

    if STOCHASTIC:
        noise = upper_noise(noise_for(key, index + start.to(tl.int32), offsets, given_grad), p)
        if EXP_AVGS is not None:
            update = rounded(update, noise, stochastic, EXP_AVGS)
        exact = p
        p = rounded(p, noise, stochastic * (1 - has_compensation), PARAMS)
        if COMPENSATIONS is not None:
            lost = shared.compensation_for(exact, p, noise, stochastic, PARAMS)
            tl.store(compensations, narrow(lost, COMPENSATIONS), compensation_mask)
    tl.store(params, narrow(p, PARAMS), mask)
    if EXP_AVGS is not None:
        tl.store(exp_avgs, narrow(update, EXP_AVGS), moment_mask)
    if EMAS is not None:
        tl.store(emas, shared.averaged(ema, p, ema_rate, PARAMS), ema_mask)


@triton.jit
def _settings(piece, entry, entries, group_floats, group_integers, sizes, clip, grad_scale, tensor_norms,
              STEPS: tl.constexpr, STEPS_AT: tl.constexpr, ALL_STOCHASTIC: tl.constexpr):
    floats, integers = shared.settings_of(entry, group_floats, group_integers)
    own = sizes + tl.load(piece + ENTRY)
    scale = tl.load(own) * shared.gradient_factor(entry, floats, clip, grad_scale, tensor_norms)
    rate1 = shared.setting(floats, integers, _BETA1, True)
    ema_rate = shared.setting(floats, integers, shared.EMA_DECAY, True)
    t = shared.step_number(entry, STEPS_AT, STEPS, 1)
    stochastic, key, index = shared.noise_settings(entry, integers, t, 0, ALL_STOCHASTIC)
    return scale, tl.load(own + entries), rate1, ema_rate, tl.cast(stochastic, tl.int32), key, index


@triton.jit(do_not_specialize=_COUNTS)
def update_tiled(
    manifest, table, group_floats, group_integers, squares, tensor_norms, grad_scale, found_inf, sizes, means,
    entries, count, search_steps, tasks, max_norm,
    PARAMS: tl.constexpr, GRADS: tl.constexpr, EXP_AVGS: tl.constexpr, EMAS: tl.constexpr, COMPENSATIONS: tl.constexpr,
    STEPS: tl.constexpr, STEPS_AT: tl.constexpr, EXP_AVGS_AT: tl.constexpr, EMAS_AT: tl.constexpr,
    STOCHASTIC: tl.constexpr, ALL_STOCHASTIC: tl.constexpr,
    LISTS: tl.constexpr, STRIDED: tl.constexpr, PATHS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):
    """A task is a band of ROWS rows, all the way across a matrix."""
    proceed, clip = shared.decide(squares, found_inf, max_norm)
    for task in range(tl.program_id(0), tasks * proceed, tl.num_programs(0)):
        piece, number = locate(table, count, search_steps, task, FIRST_UPDATE)
        entry = entry_of(piece, manifest, entries, LISTS)
        scale, kept, rate1, ema_rate, stochastic, key, index = _settings(
            piece, entry, entries, group_floats, group_integers, sizes, clip, grad_scale, tensor_norms,
            STEPS, STEPS_AT, ALL_STOCHASTIC)
        height = size(piece, X)
        bands = (height + (ROWS - 1)) // ROWS
        row, rows = (number % bands).to(tl.int32) * ROWS, tl.arange(0, ROWS)
        start, xs, ys = places(piece, entry, number // bands, 0)
        mean = tl.load(means + (tl.load(piece + FIRST_MATRIX) + number // bands))
        x_gain = (tl.rsqrt(tl.load(xs + row + rows, rows < height - row, other=0.0) / mean) * scale)[:, None]
        for path in tl.static_range(PATHS):
            width, stride = on_path(piece, entry, path, PATHS)
            first = start + tl.cast(row, tl.int64) * stride
            lanes = tl.arange(0, LANES // 8 if path + 1 < PATHS else LANES)  # narrow, to need few registers
            offsets = rows[:, None] * stride + along_y(piece, lanes, STRIDED)[None, :]
            for column in range(0, width, lanes.shape[0]):
                y_gain = tl.rsqrt(tl.load(ys + column + lanes, lanes < width - column, other=0.0))[None, :]
                at = first + along_y(piece, column, STRIDED)
                _step_tile(entry, at, offsets, lanes[None, :], width - column, rows[:, None] < height - row,
                           x_gain * y_gain, kept, rate1, ema_rate, stochastic, key, index,
                           PARAMS, GRADS, EXP_AVGS, EMAS, COMPENSATIONS, EXP_AVGS_AT, EMAS_AT, STOCHASTIC, path)


@triton.jit(do_not_specialize=_COUNTS)
def update_stacked(
    manifest, table, group_floats, group_integers, squares, tensor_norms, grad_scale, found_inf, sizes,
    entries, count, search_steps, tasks, max_norm,
    PARAMS: tl.constexpr, GRADS: tl.constexpr, EXP_AVGS: tl.constexpr, EMAS: tl.constexpr, COMPENSATIONS: tl.constexpr,
    STEPS: tl.constexpr, STEPS_AT: tl.constexpr, EXP_AVGS_AT: tl.constexpr, EMAS_AT: tl.constexpr,
    STOCHASTIC: tl.constexpr, ALL_STOCHASTIC: tl.constexpr,
    LISTS: tl.constexpr, STRIDED: tl.constexpr, LANES: tl.constexpr,
):
    """It has the tasks of `stacked`."""
    proceed, clip = shared.decide(squares, found_inf, max_norm)
    for task in range(tl.program_id(0), tasks * proceed, tl.num_programs(0)):
        piece, number = locate(table, count, search_steps, task, FIRST_UPDATE)
        entry = entry_of(piece, manifest, entries, LISTS)
        scale, kept, rate1, ema_rate, stochastic, key, index = _settings(
            piece, entry, entries, group_floats, group_integers, sizes, clip, grad_scale, tensor_norms,
            STEPS, STEPS_AT, ALL_STOCHASTIC)
        start, xs, ys, matrices = block_of_lanes(piece, entry, number, LANES)
        height, width = size(piece, X), size(piece, Y)
        has_ys = size(piece, HAS_YS)
        x_stride, y_stride = tl.load(piece + X_STRIDE), tl.load(piece + Y_STRIDE)
        offsets, lanes = lane_offsets(piece, 0, LANES, STRIDED), tl.arange(0, LANES)
        x_offsets = lane_offsets(piece, 1, LANES, STRIDED)
        y_offsets = lane_offsets(piece, 2, LANES, STRIDED)
        x_total, lacks_ys = tl.zeros((LANES,), tl.float32), (1 - has_ys).to(tl.float32)
        x_lost = x_total
        for row in range(0, height * has_ys):
            x_total, x_lost = add(x_total, x_lost, tl.load(xs + row + x_offsets, lanes < matrices, other=0.0))
        mean = x_total / height.to(tl.float32) + lacks_ys
        for row in range(0, height):
            x_gain = tl.rsqrt(tl.load(xs + row + x_offsets, lanes < matrices, other=0.0) / mean) * scale
            for column in range(0, width):
                y = tl.load(ys + column + y_offsets, lanes < matrices * has_ys, other=0.0) + lacks_ys
                _step_tile(entry, start + row * x_stride + column * y_stride, offsets, lanes, matrices, None,
                           x_gain * tl.rsqrt(y), kept, rate1, ema_rate, stochastic, key, index,
                           PARAMS, GRADS, EXP_AVGS, EMAS, COMPENSATIONS, EXP_AVGS_AT, EMAS_AT, STOCHASTIC, 0)
