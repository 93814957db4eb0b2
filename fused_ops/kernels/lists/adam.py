"""Every Adam variant, and the step counters. `abi.adam` describes the lists, tags and settings."""

import triton
import triton.language as tl

from fused_ops.abi.adam import COLUMNS, STEP_LIMIT, STEP_RESTART, Setting, Tag
from fused_ops.kernels.lists import moment_codes, walk
from fused_ops.kernels.rounding import nearest, noise_for, other_noise, rounded, scramble, upper_noise

_PARAMS_AT = tl.constexpr(COLUMNS["params"])
_GRADS_AT = tl.constexpr(COLUMNS["grads"])
_EXP_AVGS_AT = tl.constexpr(COLUMNS["exp_avgs"])
_EXP_AVG_SQS_AT = tl.constexpr(COLUMNS["exp_avg_sqs"])
_STEPS_AT = tl.constexpr(COLUMNS["steps"])
_MAX_EXP_AVG_SQS_AT = tl.constexpr(COLUMNS["max_exp_avg_sqs"])
_EMAS_AT = tl.constexpr(COLUMNS["emas"])
_COMPENSATIONS_AT = tl.constexpr(COLUMNS["compensations"])
_UNITS_AT = tl.constexpr(COLUMNS["units"])
_TOPS_AT = tl.constexpr(COLUMNS["tops"])
_SPACINGS_AT = tl.constexpr(COLUMNS["spacings"])
_SHARED = moment_codes.SHARED
_GROUP = tl.constexpr(Tag.GROUP.value)
_OFFSET = tl.constexpr(Tag.OFFSET.value)
_SETTINGS = tl.constexpr(len(Setting))
_LR = tl.constexpr(Setting.LR.value)
_RATE1 = tl.constexpr(Setting.RATE1.value)
_RATE2 = tl.constexpr(Setting.RATE2.value)
_EMA_RATE = tl.constexpr(Setting.EMA_RATE.value)
_EPS = tl.constexpr(Setting.EPS.value)
_DECAY = tl.constexpr(Setting.DECAY.value)
_L2 = tl.constexpr(Setting.L2.value)
_SIGN = tl.constexpr(Setting.SIGN.value)
_STOCHASTIC = tl.constexpr(Setting.STOCHASTIC.value)
_SEED = tl.constexpr(Setting.SEED.value)
_STEP_LIMIT = tl.constexpr(STEP_LIMIT)
_STEP_RESTART = tl.constexpr(STEP_RESTART)


@triton.jit
def _scheduled(floats, integers, SETTING: tl.constexpr):
    """A setting that may live in a tensor of the user's, which holds a decay where the array holds 1 - decay."""
    value = tl.load(floats + SETTING)
    location = tl.load(integers + SETTING)
    if location != 0:
        value = tl.load(location.to(tl.pointer_type(tl.float32)))
        if SETTING != _LR:
            value = 1.0 - value
    return value


@triton.jit
def _bias_correction(rate, t):
    """1 - (1 - rate)^t, as -expm1(t * log1p(-rate)). Series stand in where the direct forms would cancel."""
    z = rate / (2.0 - rate)
    zz = z * z
    series = 2.0 * z * (1.0 + zz * (1.0 / 3 + zz * (1.0 / 5 + zz * (1.0 / 7 + zz * (1.0 / 9)))))
    y = t * tl.where(rate < 0.25, series, -tl.log(tl.maximum(1.0 - rate, 1e-30)))
    taylor = 1.0 - y * (1.0 / 8)
    for order in tl.static_range(7, 1, -1):
        taylor = 1.0 - y * (1.0 / order) * taylor
    return tl.where(y < 0.5, y * taylor, 1.0 - tl.exp(-y))


@triton.jit
def _root(value, APPROXIMATE: tl.constexpr):
    """A GPU's approximate root and quotient are within two float32 roundings, and take a fraction of the code."""
    return tl.sqrt(value) if APPROXIMATE else tl.sqrt_rn(value)


@triton.jit
def _quotient(dividend, divisor, APPROXIMATE: tl.constexpr):
    return dividend / divisor if APPROXIMATE else tl.div_rn(dividend, divisor)


@triton.jit
def _verdict(squares, grad_scale, found_inf, max_norm):
    """Whether the step goes ahead (1 or 0), and the factor that unscales and clips the gradients."""
    proceed = tl.full((), 1, tl.int32)
    factor = tl.full((), 1.0, tl.float32)
    if found_inf is not None:
        proceed = tl.where(tl.load(found_inf) == 0.0, proceed, 0)
    if grad_scale is not None:
        factor = factor / tl.load(grad_scale)
    if squares is not None:
        norm = tl.sqrt(tl.load(squares))
        proceed = tl.where(norm < float("inf"), proceed, 0)
        factor *= tl.minimum(max_norm / (norm + 1e-6), 1.0)
    return proceed, factor


@triton.jit(do_not_specialize=["entries", "search_steps", "chunks"])
def update(
    manifest, group_floats, group_integers, squares, grad_scale, found_inf, entries, search_steps, chunks, max_norm,
    PARAMS: tl.constexpr, GRADS: tl.constexpr, EXP_AVGS: tl.constexpr, EXP_AVG_SQS: tl.constexpr,
    STEPS: tl.constexpr, MAX_EXP_AVG_SQS: tl.constexpr, EMAS: tl.constexpr, COMPENSATIONS: tl.constexpr,
    UNITS: tl.constexpr, TOPS: tl.constexpr, SPACINGS: tl.constexpr,
    STEP_OFFSET: tl.constexpr, EPS_IN_ROOT: tl.constexpr, STOCHASTIC: tl.constexpr, L2: tl.constexpr,
    ALL_STOCHASTIC: tl.constexpr, APPROXIMATE: tl.constexpr,
    LISTS: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, PATHS: tl.constexpr, EVICT: tl.constexpr,
):
    proceed, grad_factor = _verdict(squares, grad_scale, found_inf, max_norm)
    for chunk in range(tl.program_id(0), chunks * proceed, tl.num_programs(0)):
        entry, start, count = walk.locate(manifest, entries, search_steps, chunk, LISTS, CHUNK)
        floats = group_floats + walk.tag(entry, _GROUP) * _SETTINGS
        integers = group_integers + walk.tag(entry, _GROUP) * _SETTINGS
        t = tl.load(walk.address(entry, _STEPS_AT, STEPS, 0, 0)).to(tl.float32) + STEP_OFFSET
        lr = _scheduled(floats, integers, _LR)
        rate1 = _scheduled(floats, integers, _RATE1)
        rate2 = _scheduled(floats, integers, _RATE2)
        step_size = lr / _bias_correction(rate1, t)
        v_factor = 1.0 / _bias_correction(rate2, t)
        root_factor = tl.sqrt(v_factor)
        kept = 1.0 - lr * tl.load(floats + _DECAY)
        signed_factor = grad_factor * tl.load(floats + _SIGN)
        eps = tl.load(floats + _EPS)
        l2 = tl.load(floats + _L2)
        has_max = walk.present(entry, _MAX_EXP_AVG_SQS_AT)
        has_ema = walk.present(entry, _EMAS_AT)
        has_compensation = 0 if COMPENSATIONS is None else walk.present(entry, _COMPENSATIONS_AT)
        if EMAS is not None:
            ema_rate = _scheduled(floats, integers, _EMA_RATE)
        if STOCHASTIC:
            stochastic = 1 if ALL_STOCHASTIC else tl.load(integers + _STOCHASTIC).to(tl.int32)
            key = scramble(tl.load(integers + _SEED).to(tl.int32))
            key = scramble(key + t.to(tl.int32))
            first = (walk.tag(entry, _OFFSET) + start).to(tl.int32)

        for path in tl.static_range(PATHS):
            begin, end, block = walk.span(entry, count, path, PATHS, BLOCK, 8 if UNITS is None else _SHARED)
            params = walk.address(entry, _PARAMS_AT, PARAMS, start, path)
            grads = walk.address(entry, _GRADS_AT, GRADS, start, path)
            exp_avgs = walk.address(entry, _EXP_AVGS_AT, EXP_AVGS, start, path)
            exp_avg_sqs = walk.address(entry, _EXP_AVG_SQS_AT, EXP_AVG_SQS, start, path)
            if MAX_EXP_AVG_SQS is not None:
                max_exp_avg_sqs = walk.address(entry, _MAX_EXP_AVG_SQS_AT, MAX_EXP_AVG_SQS, start, path)
            if EMAS is not None:
                emas = walk.address(entry, _EMAS_AT, EMAS, start, path)
            if COMPENSATIONS is not None:
                compensations = walk.address(entry, _COMPENSATIONS_AT, COMPENSATIONS, start, path)
            if UNITS is not None:
                units = walk.address(entry, _UNITS_AT, UNITS, start // _SHARED, 0)
                tops = walk.address(entry, _TOPS_AT, TOPS, start // _SHARED, 0)
                spacings = walk.address(entry, _SPACINGS_AT, SPACINGS, start // _SHARED, 0)

            for offset in range(begin, end, block.shape[0]):
                lanes = offset + block
                p = walk.load(params, lanes, end, EVICT)
                given_grad = walk.load(grads, lanes, end, EVICT)
                g = given_grad * signed_factor
                m = walk.load(exp_avgs, lanes, end, EVICT)
                v = walk.load(exp_avg_sqs, lanes, end, EVICT)
                if MAX_EXP_AVG_SQS is not None:
                    v_max = walk.load(max_exp_avg_sqs, lanes, end * has_max, EVICT)
                if EMAS is not None:
                    ema = walk.load(emas, lanes, end * has_ema, EVICT)
                if COMPENSATIONS is not None:
                    p += walk.load(compensations, lanes, end * has_compensation, EVICT)
                if UNITS is not None:
                    m, v = moment_codes.decode(m, v, units, tops, spacings, offset, end)

                if L2:
                    g += l2 * p
                m = (1.0 - rate1) * m + rate1 * g
                v = (1.0 - rate2) * v + rate2 * g * g
                if MAX_EXP_AVG_SQS is None:
                    v_max = v
                else:
                    v_max = tl.maximum(v_max, v, propagate_nan=tl.PropagateNan.ALL)
                if EPS_IN_ROOT:
                    denominator = _root(v_max * v_factor + eps, APPROXIMATE)
                else:
                    denominator = _root(v_max, APPROXIMATE) * root_factor + eps
                p = p * kept - step_size * _quotient(m, denominator, APPROXIMATE)

                if STOCHASTIC:
                    # The gradient is the same on every replica. p is NaN wherever a moment is.
                    bits = noise_for(key, first + offset, block, given_grad)
                    noise = upper_noise(bits, p)
                    if UNITS is None:
                        m = rounded(m, noise, stochastic, EXP_AVGS)
                        v = rounded(v, noise, stochastic, EXP_AVG_SQS)
                    else:
                        m, v = moment_codes.encode(m, v, noise, other_noise(bits), eps, units, tops, spacings,
                                                   offset, end, path == 1)
                    if MAX_EXP_AVG_SQS is not None:  # one noise for both keeps the maximum at or above v
                        v_max = rounded(v_max, noise, stochastic, MAX_EXP_AVG_SQS)
                    exact = p
                    p = rounded(p, noise, stochastic * (1 - has_compensation), PARAMS)
                    if COMPENSATIONS is not None:
                        lost = tl.where(tl.abs(exact) < float("inf"), exact - nearest(p, PARAMS), 0.0)
                        lost = rounded(lost, noise, stochastic, COMPENSATIONS)
                        walk.store(compensations, lost, lanes, end * has_compensation)

                walk.store(params, p, lanes, end)
                walk.store(exp_avgs, m, lanes, end)
                walk.store(exp_avg_sqs, v, lanes, end)
                if MAX_EXP_AVG_SQS is not None:
                    walk.store(max_exp_avg_sqs, v_max, lanes, end * has_max)
                if EMAS is not None:
                    walk.store(emas, ema + ema_rate * (nearest(p, PARAMS) - ema), lanes, end * has_ema)


@triton.jit(do_not_specialize=["entries"])
def advance(manifest, squares, found_inf, grad_norm, skipped, entries, STEPS: tl.constexpr, LISTS: tl.constexpr):
    """Counts the step and reports on it. A launch of its own, since many programs of `update` read each counter."""
    proceed, _ = _verdict(squares, None, found_inf, 1.0)
    for index in range(tl.program_id(0), entries, tl.num_programs(0)):
        step = walk.address(walk.entry_at(manifest, entries, index, LISTS), _STEPS_AT, STEPS, 0, 0)
        count = tl.load(step) + proceed.to(STEPS)
        if STEPS == tl.float32:
            count = tl.where(count * proceed.to(STEPS) >= _STEP_LIMIT, _STEP_RESTART, count)
        tl.store(step, count)
    if tl.program_id(0) == 0:
        if skipped is not None:
            tl.store(skipped, (1 - proceed).to(tl.int8))
        if grad_norm is not None and squares is not None:
            tl.store(grad_norm, tl.sqrt(tl.load(squares)))
