"""Adafactor's state and settings, and its formula in plain PyTorch."""

import enum
from collections.abc import Mapping

import torch
from torch import Tensor

from fused_ops.abi import OWN_SHAPE, Role
from fused_ops.optim.formula import rate_of
from fused_ops.optim.groups import Scheduled, Setting
from fused_ops.optim.rule import State

_FLOAT32 = Role(written=True, dtypes=(torch.float32,), elements_per_value=OWN_SHAPE)
MOMENT = State("exp_avg", is_wanted=lambda group: group["beta1"] is not None)
OF_VECTORS = State("exp_avg_sq", shape_for=lambda shape: shape if len(shape) < 2 else None, role=_FLOAT32)
OF_ROWS = State("exp_avg_sq_row", shape_for=lambda shape: shape[:-1] if len(shape) > 1 else None, role=_FLOAT32)
OF_COLUMNS = State(
    "exp_avg_sq_col", shape_for=lambda shape: (*shape[:-2], shape[-1]) if len(shape) > 1 else None, role=_FLOAT32
)
RMS = State("RMS", shape_for=lambda _: (), role=_FLOAT32)
STATE = (MOMENT, OF_VECTORS, OF_ROWS, OF_COLUMNS, RMS)


class Own(enum.IntEnum):
    """Numbers the rule's own settings, for the kernels."""

    BETA1 = 0
    EPS = 1  # added to the gradient's square
    LEAST_RMS = 2
    CLIP_THRESHOLD = 3
    DECAY_RATE = 4
    SCALE_PARAMETER = 5
    RELATIVE_STEP = 6
    WARMUP_INIT = 7


# In the order of `Own`
SETTINGS = (
    Setting("beta1", 0.9, is_a_decay=True, below=1),
    Setting("eps", 1e-30),
    Setting("least_rms", 1e-3),
    Setting("clip_threshold", 1.0),
    Setting("decay_rate", -0.8, is_signed=True),
    *[Setting(name, is_a_switch=True) for name in ("scale_parameter", "relative_step", "warmup_init")],
)


def _rms(values: Tensor) -> Tensor:
    return (values.square().sum() / max(values.numel(), 1)).sqrt()


def learning_rate(settings: Mapping[str, Scheduled], t: Tensor, rms: Tensor) -> Scheduled:
    lr = settings["lr"]
    if settings["relative_step"]:
        lr = t.rsqrt().minimum(1e-6 * t if settings["warmup_init"] else torch.full_like(t, 1e-2))
    return lr * rms.clamp(min=settings["least_rms"]) if settings["scale_parameter"] else lr  # type: ignore[arg-type]


def formula(p: Tensor, g: Tensor, state: dict[str, Tensor], settings: Mapping[str, Scheduled], t: Tensor) -> Tensor:
    rate, squares = t ** settings["decay_rate"], g * g + settings["eps"]

    def averaged(one: State, values: Tensor) -> Tensor:
        state[one.key] = (1 - rate) * state[one.key] + rate * values
        return state[one.key]

    if p.dim() < 2:
        update = g * averaged(OF_VECTORS, squares).rsqrt()
    elif p.numel() == 0:
        update = g
    else:
        rows, columns = averaged(OF_ROWS, squares.mean(-1)), averaged(OF_COLUMNS, squares.mean(-2))
        update = g * ((rows / rows.mean(-1, keepdim=True)).rsqrt()[..., None] * columns.rsqrt()[..., None, :])
    if settings["scale_parameter"]:
        state[RMS.key] = _rms(p)
    lr = learning_rate(settings, t, state[RMS.key])
    update = update * (lr / (_rms(update) / settings["clip_threshold"]).clamp(min=1))
    if MOMENT.key in state:
        rate1 = rate_of(settings["beta1"], t)
        update = state[MOMENT.key] = (1 - rate1) * state[MOMENT.key] + rate1 * update
    return p * (1 - lr * settings["weight_decay"]) - update
