"""The elementwise update rules, and the one kernel that runs them all.

A rule has up to three tiles of state, and up to five scalars, which it works out once for each chunk. It gives the
direction of the step: the weights then move against that, by the rule's first scalar. The direction must be NaN
wherever any state is.
"""

import triton
import triton.language as tl

from fused_ops.kernels import walk
from fused_ops.kernels.rounding import noise_for, other_noise, rounded, upper_noise
from fused_ops.optim.kernels import moment_codes, shared
from fused_ops.optim.kernels.shared import OWN, setting

_BLOCK_SIZE = moment_codes.BLOCK_SIZE


@triton.jit
def _bias_correction(rate, t):
    """Computes 1 - (1 - rate)^t, as -expm1(t * log1p(-rate)). Series stand in where the direct forms would cancel."""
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
def _adam(g, m, v, v_max, rate1, rate2, eps, v_factor,
          EPS_IN_ROOT: tl.constexpr, AMSGRAD: tl.constexpr, APPROXIMATE: tl.constexpr):
    m = (1.0 - rate1) * m + rate1 * g
    v = (1.0 - rate2) * v + rate2 * g * g
    v_max = tl.maximum(v_max, v, propagate_nan=tl.PropagateNan.ALL) if AMSGRAD else v
    if EPS_IN_ROOT:
        denominator = _root(v_max * v_factor + eps, APPROXIMATE)
    else:
        denominator = _root(v_max, APPROXIMATE) * v_factor + eps
    return _quotient(m, denominator, APPROXIMATE), m, v, v_max


@triton.jit
def _lion(g, m, rate1, rate2):
    blend = (1.0 - rate1) * m + rate1 * g
    # Zero stays zero, and NaN stays NaN.
    return tl.where(blend > 0, 1.0, tl.where(blend < 0, -1.0, blend)), (1.0 - rate2) * m + rate2 * g


@triton.jit
def _scalars(floats, integers, lr, t, RULE: tl.constexpr):
    """Returns the size of the step, and four more for `_direction`. With 8-bit state, the third of those is eps."""
    rate1, rate2 = setting(floats, integers, OWN, True), setting(floats, integers, OWN + 1, True)
    size, eps, v_factor = lr, lr, lr
    if RULE == "adam" or RULE == "adam_eps_in_root":
        size, eps = lr / _bias_correction(rate1, t), setting(floats, integers, OWN + 2)
        v_factor = 1.0 / _bias_correction(rate2, t)
        if RULE == "adam":
            v_factor = tl.sqrt(v_factor)
    return size, rate1, rate2, eps, v_factor


@triton.jit
def _direction(g, first, second, third, rate1, rate2, eps, v_factor,
               RULE: tl.constexpr, HAS_THIRD: tl.constexpr, APPROXIMATE: tl.constexpr):
    """Returns the direction, and the new state."""
    if RULE == "adam" or RULE == "adam_eps_in_root":
        direction, first, second, third = _adam(g, first, second, third, rate1, rate2, eps, v_factor,
                                                RULE == "adam_eps_in_root", HAS_THIRD, APPROXIMATE)
    elif RULE == "lion":
        direction, first = _lion(g, first, rate1, rate2)
    else:
        tl.static_assert(False, "a rule has no branch here")
    return direction, first, second, third


@triton.jit(do_not_specialize=["entries", "search_steps", "chunks"])
def update(
    manifest, group_floats, group_integers, squares, tensor_norms, grad_scale, found_inf,
    entries, search_steps, chunks, max_norm, RULE: tl.constexpr,
    PARAMS: tl.constexpr, GRADS: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
    STEPS: tl.constexpr, EMAS: tl.constexpr, COMPENSATIONS: tl.constexpr, CODED: tl.constexpr,
    FIRST_AT: tl.constexpr, SECOND_AT: tl.constexpr, THIRD_AT: tl.constexpr, STEPS_AT: tl.constexpr,
    EMAS_AT: tl.constexpr, COMPENSATIONS_AT: tl.constexpr, SCALES_AT: tl.constexpr,
    STEP_OFFSET: tl.constexpr, STOCHASTIC: tl.constexpr, ALL_STOCHASTIC: tl.constexpr, L2: tl.constexpr,
    APPROXIMATE: tl.constexpr,
    LISTS: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, PATHS: tl.constexpr, EVICT: tl.constexpr,
):
    """Each list has a dtype, which is None if it is absent, and a column of the manifest.

    FIRST to THIRD are the rule's state, of which only some entries may have the third. If they are CODED, the first two
    are 8-bit, with three lists of scales.
    """
    proceed, clip = shared.decide(squares, found_inf, max_norm)
    for chunk in range(tl.program_id(0), chunks * proceed, tl.num_programs(0)):
        entry, start, count = walk.locate(manifest, entries, search_steps, chunk, LISTS, CHUNK)
        floats, integers = shared.settings_of(entry, group_floats, group_integers)
        t = shared.step_number(entry, STEPS_AT, STEPS, STEP_OFFSET)
        lr = shared.setting(floats, integers, shared.LR)
        size, rate1, rate2, eps, v_factor = _scalars(floats, integers, lr, t, RULE)
        kept = 1.0 - lr * shared.setting(floats, integers, shared.WEIGHT_DECAY)
        factor = shared.gradient_factor(entry, floats, clip, grad_scale, tensor_norms)
        has_compensation = 0 if COMPENSATIONS is None else walk.present(entry, COMPENSATIONS_AT)
        if L2:
            l2 = shared.setting(floats, integers, shared.L2)
        if THIRD is not None:
            has_third = walk.present(entry, THIRD_AT)
        if EMAS is not None:
            has_ema, ema_rate = walk.present(entry, EMAS_AT), shared.setting(floats, integers, shared.EMA_DECAY, True)
        if STOCHASTIC:
            stochastic, key, index = shared.noise_settings(entry, integers, t, start, ALL_STOCHASTIC)

        for path in tl.static_range(PATHS):
            begin, end, block = walk.span(entry, count, path, PATHS, BLOCK, _BLOCK_SIZE if CODED else 8)
            params = walk.address(entry, 0, PARAMS, start, path)
            grads = walk.address(entry, 1, GRADS, start, path)
            firsts = walk.address(entry, FIRST_AT, FIRST, start, path)
            if SECOND is not None:
                seconds = walk.address(entry, SECOND_AT, SECOND, start, path)
            if THIRD is not None:
                thirds = walk.address(entry, THIRD_AT, THIRD, start, path)
            if EMAS is not None:
                emas = walk.address(entry, EMAS_AT, EMAS, start, path)
            if COMPENSATIONS is not None:
                compensations = walk.address(entry, COMPENSATIONS_AT, COMPENSATIONS, start, path)
            if CODED:
                units = walk.address(entry, SCALES_AT, tl.float32, start // _BLOCK_SIZE, 0)
                tops = walk.address(entry, SCALES_AT + 1, tl.float32, start // _BLOCK_SIZE, 0)
                spacings = walk.address(entry, SCALES_AT + 2, tl.float32, start // _BLOCK_SIZE, 0)

            for offset in range(begin, end, block.shape[0]):
                lanes = offset + block
                p = walk.load(params, lanes, end, EVICT)
                given_grad = walk.load(grads, lanes, end, EVICT)
                g = given_grad * factor
                first = walk.load(firsts, lanes, end, EVICT)
                second, third = g, g  # for a rule that has none
                if SECOND is not None:
                    second = walk.load(seconds, lanes, end, EVICT)
                if THIRD is not None:
                    third = walk.load(thirds, lanes, end * has_third, EVICT)
                if EMAS is not None:
                    ema = walk.load(emas, lanes, end * has_ema, EVICT)
                if COMPENSATIONS is not None:
                    p += walk.load(compensations, lanes, end * has_compensation, EVICT)
                if CODED:
                    first, second = moment_codes.decode(first, second, units, tops, spacings, offset, end)

                if L2:
                    g += l2 * p
                direction, first, second, third = _direction(g, first, second, third, rate1, rate2, eps, v_factor,
                                                             RULE, THIRD is not None, APPROXIMATE)
                p = p * kept - size * direction

                if STOCHASTIC:
                    # The gradient is the same on every replica.
                    bits = noise_for(key, index + offset, block, given_grad)
                    noise = upper_noise(bits, p)
                    if CODED:
                        first, second = moment_codes.encode(first, second, noise, other_noise(bits), eps, units, tops,
                                                            spacings, offset, end, path == 1)
                    else:
                        first = rounded(first, noise, stochastic, FIRST)
                        if SECOND is not None:
                            second = rounded(second, noise, stochastic, SECOND)
                    if THIRD is not None:  # one noise for all keeps a maximum at or above what it is the maximum of
                        third = rounded(third, noise, stochastic, THIRD)
                    exact = p
                    p = rounded(p, noise, stochastic * (1 - has_compensation), PARAMS)
                    if COMPENSATIONS is not None:
                        lost = shared.compensation_for(exact, p, noise, stochastic, PARAMS)
                        walk.store(compensations, lost, lanes, end * has_compensation)

                walk.store(params, p, lanes, end)
                walk.store(firsts, first, lanes, end)
                if SECOND is not None:
                    walk.store(seconds, second, lanes, end)
                if THIRD is not None:
                    walk.store(thirds, third, lanes, end * has_third)
                if EMAS is not None:
                    walk.store(emas, shared.averaged(ema, p, ema_rate, PARAMS), lanes, end * has_ema)
