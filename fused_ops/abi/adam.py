"""What the Adam kernels read. `Lists` is the one declaration behind the roles, the op's schema and the manifest."""

import enum
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from fused_ops.abi.moment_codes import SHARED
from fused_ops.abi.roles import Role, roles_of
from fused_ops.checks import FLOATS

STEP_DTYPES = (torch.float32, torch.int64)
# float32 cannot count past the limit, and the rounding noise must go on changing. So a count there goes back a little.
STEP_LIMIT = 2.0**24
STEP_RESTART = STEP_LIMIT - 2.0**20

_MOMENTS = Role(written=True, dtypes=(*FLOATS, torch.int8))
_SCALES = Role(written=True, optional=True, dtypes=(torch.float32,), elements_per_value=SHARED)


class Lists(NamedTuple):
    """The update kernel takes each one's dtype under its name in capitals."""

    params: Annotated[Sequence[Tensor], Role(written=True)]
    grads: Annotated[Sequence[Tensor], Role()]
    exp_avgs: Annotated[Sequence[Tensor], _MOMENTS]
    exp_avg_sqs: Annotated[Sequence[Tensor], _MOMENTS]
    steps: Annotated[Sequence[Tensor], Role(dtypes=STEP_DTYPES, elements_per_value=None)]
    max_exp_avg_sqs: Annotated[Sequence[Tensor], Role(written=True, optional=True)] = ()
    emas: Annotated[Sequence[Tensor], Role(written=True, optional=True, dtypes=(torch.float32,))] = ()
    compensations: Annotated[Sequence[Tensor], Role(written=True, optional=True, dtypes=(torch.bfloat16,))] = ()
    # For the entries whose moments are int8, as `moment_codes` describes
    units: Annotated[Sequence[Tensor], _SCALES] = ()
    tops: Annotated[Sequence[Tensor], _SCALES] = ()
    spacings: Annotated[Sequence[Tensor], _SCALES] = ()


ROLES = roles_of(Lists)
COLUMNS = {role.name: column for column, role in enumerate(ROLES)}
OPTIONAL_LISTS = tuple(role.name for role in ROLES if role.optional)
SCALE_LISTS = tuple(role.name for role in ROLES if role.is_blockwise)


class Tag(enum.IntEnum):
    GROUP = 0
    OFFSET = 1  # of the entry's first element in the unsharded parameter


class Setting(enum.IntEnum):
    """Columns of two arrays, one float32 and one int64, which have a row for each parameter group."""

    # Floats. For these four, a non-zero integer is the address of a float32 tensor that is read instead.
    LR = 0
    RATE1 = 1  # 1 - beta1, formed in double precision
    RATE2 = 2
    EMA_RATE = 3
    # Floats
    EPS = 4
    DECAY = 5  # decoupled weight decay
    L2 = 6  # weight decay added to the gradient
    SIGN = 7  # -1 to maximize
    # Integers
    STOCHASTIC = 8
    SEED = 9
