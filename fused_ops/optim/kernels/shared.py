"""What every step does, whatever its rule: it reads settings, clips, rounds the weights and keeps their average."""


import triton
import triton.language as tl

from fused_ops.kernels import walk
from fused_ops.kernels.rounding import nearest, rounded, scramble
from fused_ops.optim.groups import ROW_LENGTH, Column
from fused_ops.optim.rule import STEP_LIMIT, STEP_RESTART, Tag

LR = tl.constexpr(Column.LR.value)
WEIGHT_DECAY = tl.constexpr(Column.WEIGHT_DECAY.value)
L2 = tl.constexpr(Column.L2.value)
EMA_DECAY = tl.constexpr(Column.EMA_DECAY.value)
OWN = tl.constexpr(Column.OWN.value)
_SIGN = tl.constexpr(Column.SIGN.value)
_MAX_TENSOR_NORM = tl.constexpr(Column.MAX_TENSOR_NORM.value)
_STOCHASTIC = tl.constexpr(Column.STOCHASTIC.value)
_SEED = tl.constexpr(Column.SEED.value)
_ROW_LENGTH = tl.constexpr(int(ROW_LENGTH))
_GROUP = tl.constexpr(Tag.GROUP.value)
_OFFSET = tl.constexpr(Tag.OFFSET.value)
_NUMBER = tl.constexpr(Tag.NUMBER.value)
_STEP_LIMIT = tl.constexpr(STEP_LIMIT)
_STEP_RESTART = tl.constexpr(STEP_RESTART)


@triton.jit
def settings_of(entry, group_floats, group_integers):
    row = walk.tag(entry, _GROUP) * _ROW_LENGTH
    return group_floats + row, group_integers + row


@triton.jit
def setting(floats, integers, COLUMN: tl.constexpr, IS_A_DECAY: tl.constexpr = False):
    """A decay comes as its rate, 1 - decay."""
    value = tl.load(floats + COLUMN)
    location = tl.load(integers + COLUMN)
    if location != 0:
        value = tl.load(location.to(tl.pointer_type(tl.float32)))
        if IS_A_DECAY:
            value = 1.0 - value
    return value


@triton.jit
def step_number(entry, STEPS_AT: tl.constexpr, STEPS: tl.constexpr, STEP_OFFSET: tl.constexpr):
    return tl.load(walk.address(entry, STEPS_AT, STEPS, 0, 0)).to(tl.float32) + STEP_OFFSET


@triton.jit
def decide(squares, found_inf, max_norm):
    """Returns whether the step goes ahead (1 or 0), and the factor that clips all the gradients."""
    proceed = tl.full((), 1, tl.int32)
    clip = tl.full((), 1.0, tl.float32)
    if found_inf is not None:
        proceed = tl.where(tl.load(found_inf) == 0.0, proceed, 0)
    if squares is not None:
        norm = tl.sqrt(tl.load(squares))
        proceed = tl.where(norm < float("inf"), proceed, 0)
        clip = tl.minimum(max_norm / (norm + 1e-6), 1.0)
    return proceed, clip


@triton.jit
def gradient_factor(entry, floats, clip, grad_scale, tensor_norms):
    """Returns what unscales the entry's gradient, clips it, and turns it round to maximize."""
    factor = tl.load(floats + _SIGN)
    if grad_scale is not None:
        factor = factor / tl.load(grad_scale)
    if tensor_norms is not None:
        norm = tl.load(tensor_norms + walk.tag(entry, _NUMBER)) * clip
        factor *= tl.minimum(tl.load(floats + _MAX_TENSOR_NORM) / (norm + 1e-6), 1.0)
    return factor * clip


@triton.jit
def noise_settings(entry, integers, t, start, ALL_STOCHASTIC: tl.constexpr):
    """Returns whether the entry rounds stochastically (1 or 0), its key, and the index of the element at `start`."""
    stochastic = 1 if ALL_STOCHASTIC else tl.load(integers + _STOCHASTIC).to(tl.int32)
    key = scramble(scramble(tl.load(integers + _SEED).to(tl.int32)) + t.to(tl.int32))
    return stochastic, key, (walk.tag(entry, _OFFSET) + start).to(tl.int32)


@triton.jit
def compensation_for(exact, stored, noise, stochastic, PARAMS: tl.constexpr):
    lost = tl.where(tl.abs(exact) < float("inf"), exact - nearest(stored, PARAMS), 0.0)
    return rounded(lost, noise, stochastic, tl.bfloat16)


@triton.jit
def averaged(ema, stored, rate, PARAMS: tl.constexpr):
    return ema + rate * (nearest(stored, PARAMS) - ema)


@triton.jit(do_not_specialize=["entries"])
def count_steps(manifest, squares, found_inf, grad_norm, skipped, entries,
                STEPS: tl.constexpr, STEPS_AT: tl.constexpr, LISTS: tl.constexpr):
    """Counts the step and reports on it. It is a launch of its own, since many programs read each counter."""
    proceed, _ = decide(squares, found_inf, 1.0)
    for index in range(tl.program_id(0), entries, tl.num_programs(0)):
        step = walk.address(walk.entry_at(manifest, entries, index, LISTS), STEPS_AT, STEPS, 0, 0)
        count = tl.load(step) + proceed.to(STEPS)
        if STEPS == tl.float32:
            count = tl.where(count * proceed.to(STEPS) >= _STEP_LIMIT, _STEP_RESTART, count)
        tl.store(step, count)
    if tl.program_id(0) == 0:
        if skipped is not None:
            tl.store(skipped, (1 - proceed).to(tl.int8))
        if grad_norm is not None and squares is not None:
            tl.store(grad_norm, tl.sqrt(tl.load(squares)))
