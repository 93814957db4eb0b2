"""Cases of `linear`, on a frozen square weight with one float32 adapter.

It has no kernel of its own to check, tune or audit, so this family is not in the catalogue. Only the sweep runs it.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from fused_ops_autotune.cases.base import Case
from fused_ops_autotune.cases.rows import Arguments, Oracle, Random, RowFamily, Shape, Tensors
from torch import Tensor

from fused_ops import Adapter

_GROUP = 64  # the elements of a coded weight that share a scale
_FLOAT8 = torch.float8_e4m3fn


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor, adapters: Sequence[Adapter], weight_scale: Tensor | None, block: object
) -> Tensor:
    """Casts the adapter to x's dtype, as autocast would."""
    if weight_scale is not None:
        groups = weight.to(x.dtype).view(*weight_scale.shape, _GROUP)
        weight = (groups * weight_scale.to(x.dtype).unsqueeze(-1)).view(weight.shape)
    ((down, up, scale, _),) = adapters
    assert down is not None
    return F.linear(x, weight, bias) + F.linear(F.linear(x, down.to(x.dtype)), up.to(x.dtype)) * scale


def _operands(case: Case, random: Random) -> Tensors:
    """A coded weight is held as bytes, which every device can copy."""
    width, rank = case.shapes[0][-1], dict(case.settings)["rank"]
    operands = {
        "x": random(case.shapes[0], case.dtype),
        "weight": random((width, width), case.dtype),
        "bias": random((width,), case.dtype),
        "down": random((rank, width), "float32") / width**0.5,
        "up": random((width, rank), "float32"),
    }
    if "float8" in case.options:
        operands["weight"] = operands["weight"].cpu().to(_FLOAT8).view(torch.int8).to(operands["x"].device)
        operands["weight_scale"] = random((width, width // _GROUP), case.dtype)
    return operands


def _arguments(case: Case, operands: Tensors, tokens: slice) -> Arguments:
    is_coded = "float8" in case.options
    return {
        "x": operands["x"],
        "weight": operands["weight"].to(torch.int8).view(_FLOAT8) if is_coded else operands["weight"],
        "bias": operands["bias"],
        "adapters": [Adapter(operands["down"], operands["up"], 0.5)],
        "weight_scale": operands.get("weight_scale"),
        "block": (1, _GROUP) if is_coded else None,
    }


def linear_case(workload: str, shape: Shape, dtype: str, rank: int, is_coded: bool = False) -> Case:
    options = f"rank {rank}", f"{shape[0] * shape[1]} tokens", *(["float8"] if is_coded else [])
    return Case("linear", workload, (shape,), (("x", dtype),), options, settings=(("rank", rank),))


FAMILY = RowFamily(
    oracles={"linear": Oracle(_linear)},
    operands=_operands,
    arguments=_arguments,
    constants=("weight", "weight_scale", "bias"),
    workloads={},
    cases_at=lambda *_: [],
    checked=(),
)
