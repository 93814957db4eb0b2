"""Works out the size of each parameter's step, and takes it."""

import triton
import triton.language as tl

from fused_ops.abi import manifest as layout
from fused_ops.abi.adafactor import Own
from fused_ops.abi.steps import Column
from fused_ops.kernels.adafactor import pieces
from fused_ops.kernels.lists import walk
from fused_ops.kernels.rounding import narrow, noise_for, rounded, upper_noise, widen
from fused_ops.kernels.steps import shared
from fused_ops.kernels.sums import add, add_up

_NUMEL = tl.constexpr(layout.NUMEL)
_BETA1 = tl.constexpr(int(Column.OWN + Own.BETA1))
_LEAST_RMS = tl.constexpr(int(Column.OWN + Own.LEAST_RMS))
_CLIP_THRESHOLD = tl.constexpr(int(Column.OWN + Own.CLIP_THRESHOLD))
_SCALE_PARAMETER = tl.constexpr(int(Column.OWN + Own.SCALE_PARAMETER))
_RELATIVE_STEP = tl.constexpr(int(Column.OWN + Own.RELATIVE_STEP))
_WARMUP_INIT = tl.constexpr(int(Column.OWN + Own.WARMUP_INIT))
_COUNTS = ["entries", "count", "search_steps", "tasks"]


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
    own = sizes + tl.load(piece + pieces.ENTRY)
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
    LISTS: tl.constexpr, PATHS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):
    """A task is a band of ROWS rows, all the way across a matrix."""
    proceed, clip = shared.decide(squares, found_inf, max_norm)
    for task in range(tl.program_id(0), tasks * proceed, tl.num_programs(0)):
        piece, number = pieces.locate(table, count, search_steps, task, pieces.FIRST_UPDATE)
        entry = pieces.entry_of(piece, manifest, entries, LISTS)
        scale, kept, rate1, ema_rate, stochastic, key, index = _settings(
            piece, entry, entries, group_floats, group_integers, sizes, clip, grad_scale, tensor_norms,
            STEPS, STEPS_AT, ALL_STOCHASTIC)
        height = pieces.size(piece, pieces.X)
        bands = (height + (ROWS - 1)) // ROWS
        row, rows = (number % bands).to(tl.int32) * ROWS, tl.arange(0, ROWS)
        start, xs, ys = pieces.places(piece, entry, number // bands, 0)
        mean = tl.load(means + (tl.load(piece + pieces.FIRST_MATRIX) + number // bands))
        x_gain = (tl.rsqrt(tl.load(xs + row + rows, rows < height - row, other=0.0) / mean) * scale)[:, None]
        for path in tl.static_range(PATHS):
            width, stride = pieces.on_path(piece, entry, path, PATHS)
            first = start + tl.cast(row, tl.int64) * stride
            lanes = tl.arange(0, LANES // 8 if path + 1 < PATHS else LANES)  # narrow, to need few registers
            offsets = rows[:, None] * stride + lanes[None, :]
            for column in range(0, width, lanes.shape[0]):
                y_gain = tl.rsqrt(tl.load(ys + column + lanes, lanes < width - column, other=0.0))[None, :]
                _step_tile(entry, first + column, offsets, lanes[None, :], width - column, rows[:, None] < height - row,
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
    """It has the tasks of `statistics.stacked`."""
    proceed, clip = shared.decide(squares, found_inf, max_norm)
    for task in range(tl.program_id(0), tasks * proceed, tl.num_programs(0)):
        piece, number = pieces.locate(table, count, search_steps, task, pieces.FIRST_UPDATE)
        entry = pieces.entry_of(piece, manifest, entries, LISTS)
        scale, kept, rate1, ema_rate, stochastic, key, index = _settings(
            piece, entry, entries, group_floats, group_integers, sizes, clip, grad_scale, tensor_norms,
            STEPS, STEPS_AT, ALL_STOCHASTIC)
        start, xs, ys, matrices = pieces.block_of_lanes(piece, entry, number, LANES)
        height, width = pieces.size(piece, pieces.X), pieces.size(piece, pieces.Y)
        has_ys = pieces.size(piece, pieces.HAS_YS)
        x_stride, y_stride = tl.load(piece + pieces.X_STRIDE), tl.load(piece + pieces.Y_STRIDE)
        offsets, lanes = pieces.lane_offsets(piece, 0, LANES, STRIDED), tl.arange(0, LANES)
        x_offsets = pieces.lane_offsets(piece, 1, LANES, STRIDED)
        y_offsets = pieces.lane_offsets(piece, 2, LANES, STRIDED)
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
