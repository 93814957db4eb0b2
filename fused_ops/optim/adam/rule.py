"""Adam as an update rule, with float or 8-bit moments."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fused_ops.abi import Role
from fused_ops.checks import FLOATS
from fused_ops.errors import ArgumentError
from fused_ops.multi_tensor.configs import ListKernel
from fused_ops.multi_tensor.layout import Sublist
from fused_ops.optim.adam import moment_codes
from fused_ops.optim.adam.configs import CODED_UPDATE, UPDATE
from fused_ops.optim.adam.moment_codes import BLOCK_SIZE, SCALE_LISTS, STATE_KEYS
from fused_ops.optim.formula import rate_of
from fused_ops.optim.groups import BETAS, Group, Scheduled, Setting
from fused_ops.optim.rule import ElementwiseRule, State, Step

_MOMENT = Role(written=True, dtypes=(*FLOATS, torch.int8))
_SCALES = Role(written=True, optional=True, dtypes=(torch.float32,), elements_per_value=BLOCK_SIZE)


def _formula(
    p: Tensor, g: Tensor, state: dict[str, Tensor], settings: Mapping[str, Scheduled], t: Tensor, eps_in_root: bool
) -> Tensor:
    rate1, rate2 = rate_of(settings["beta1"], t), rate_of(settings["beta2"], t)
    correction1, correction2 = (-torch.expm1(t * torch.log1p(-rate)) for rate in (rate1, rate2))
    m = state["exp_avg"] = (1 - rate1) * state["exp_avg"] + rate1 * g
    v = state["exp_avg_sq"] = (1 - rate2) * state["exp_avg_sq"] + rate2 * g * g
    if "max_exp_avg_sq" in state:
        v = state["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], v)
    lr, eps = settings["lr"], settings["eps"]
    root = (v / correction2 + eps).sqrt() if eps_in_root else v.sqrt() / correction2.sqrt() + eps
    return p * (1 - lr * settings["weight_decay"]) - lr / correction1 * (m / root)


class _Adam(ElementwiseRule):
    def kernel_for(self, sublist: Sublist) -> ListKernel:
        """Also refuses codes without scales, since the kernel would use the address of a scale that is not there."""
        dtypes = sublist.dtypes_by_name
        are_codes = [dtypes[name] == torch.int8 for name in ("exp_avgs", "exp_avg_sqs")]
        if not any(are_codes) and dtypes.keys().isdisjoint(SCALE_LISTS):
            return UPDATE
        has_scales = (sublist.places[:, [self.columns[name] for name in SCALE_LISTS]] >= 0).all()
        if not all(are_codes) or not has_scales:
            raise ArgumentError("exp_avgs and exp_avg_sqs must be floats, or both be int8 codes with all their scales")
        if "max_exp_avg_sqs" in dtypes:
            raise ArgumentError("amsgrad is not supported with 8-bit moments")
        return CODED_UPDATE

    def may_approximate(self, step: Step, sublist: Sublist) -> bool:
        """Allows it for 16-bit weights, if eps drowns the root of a subnormal (1.1e-19), which would become zero."""
        if sublist.dtypes[0] == torch.float32:
            return False
        all_eps = [group.values["eps"] for group in step.groups]
        return all(not isinstance(eps, Tensor) and eps >= 1e-15 for eps in all_eps)

    def read_state(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if tensors["exp_avgs"].dtype != torch.int8:
            return super().read_state(tensors)
        m, v = moment_codes.decode(moment_codes.Coded(*[tensors[name] for name in STATE_KEYS]))
        return {"exp_avg": m, "exp_avg_sq": v}

    def coded_state(
        self, tensors: Mapping[str, Tensor], state: Mapping[str, Tensor], group: Group, bits: Callable[[], Tensor]
    ) -> dict[str, Tensor] | None:
        if tensors["exp_avgs"].dtype != torch.int8:
            return None
        noises = bits() >> 16, (bits() * 0x2C1B3C6D) >> 16
        coded = moment_codes.encode(state["exp_avg"], state["exp_avg_sq"], *noises, group.values["eps"])
        return dict(zip(STATE_KEYS, coded, strict=True))


def _declare(name: str, eps_in_root: bool) -> _Adam:
    return _Adam(
        name=name,
        state=[
            State("exp_avg", role=_MOMENT),
            State("exp_avg_sq", role=_MOMENT),
            State("max_exp_avg_sq", is_wanted=lambda group: bool(group["amsgrad"])),
        ],
        settings=[*BETAS, Setting("eps")],
        formula=functools.partial(_formula, eps_in_root=eps_in_root),
        kernel=UPDATE,
        more_roles=[dataclasses.replace(_SCALES, name=name) for name in SCALE_LISTS],
        labels=["eps_in_root"] if eps_in_root else [],
    )


ADAM = _declare("adam", eps_in_root=False)
ONERT_ADAM = _declare("adam_eps_in_root", eps_in_root=True)
