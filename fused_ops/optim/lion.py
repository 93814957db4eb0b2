"""Lion, from "Symbolic Discovery of Optimization Algorithms" (Chen and others, 2023)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_ops.errors import ArgumentError
from fused_ops.optim import checkpoints
from fused_ops.optim.base import FusedOptimizer, SharedOptions
from fused_ops.optim.checkpoints import Loader, Loading
from fused_ops.optim.configs import update_kernel
from fused_ops.optim.ema import EmaAccess
from fused_ops.optim.formula import rate_of
from fused_ops.optim.groups import BETAS, ParamGroup, Scheduled, betas_of
from fused_ops.optim.in_backward import StepInBackward
from fused_ops.optim.rule import ElementwiseRule, State


def _formula(p: Tensor, g: Tensor, state: dict[str, Tensor], settings: Mapping[str, Scheduled], t: Tensor) -> Tensor:
    m, rate1, rate2 = state["exp_avg"], rate_of(settings["beta1"], t), rate_of(settings["beta2"], t)
    blend = (1 - rate1) * m + rate1 * g
    state["exp_avg"] = (1 - rate2) * m + rate2 * g
    direction = torch.where(blend.isnan(), blend, blend.sign())
    return p * (1 - settings["lr"] * settings["weight_decay"]) - settings["lr"] * direction


class _LionLoader(Loader):
    def read_state(self, name: str, saved: dict[str, Any], param: Tensor, group: ParamGroup) -> dict[str, Any]:
        """Starts a missing count at zero. Other libraries' Lion keeps none, and ours only seeds the rounding."""
        if second_moments := [key for key in saved if str(key).startswith("exp_avg_sq")]:
            raise ArgumentError(f"{name} is of another optimizer: it has {second_moments[0]}, which Lion does not keep")
        return super().read_state(name, {"step": 0} | saved if "exp_avg" in saved else saved, param, group)

    def check_foreign_state(self, name: str, saved: dict[str, Any], param: Tensor) -> None:
        checkpoints.check_keys(name, saved, ["exp_avg"])

    def check_that_all_arrived(self, own: ParamGroup, loaded: ParamGroup, members: Sequence[Loading]) -> None:
        """Also refuses other betas. AdamW's checkpoint has every key of Lion's, so only the values tell them apart."""
        super().check_that_all_arrived(own, loaded, members)
        was_filled_in = self.is_blank and any(one.own and one.saved.get("step") is one.own["step"] for one in members)
        if was_filled_in and loaded["betas"][1] != own["betas"][1]:
            raise ArgumentError(
                f"the checkpoint has betas {loaded['betas']} and this Lion has {own['betas']}, so it may be of another "
                f"optimizer. {checkpoints.ADVICE}"
            )


class Lion(EmaAccess, StepInBackward, FusedOptimizer):
    """Moves each weight by the learning rate, against the sign of a blend of its gradient and its one moment.

    Its methods are those of `Adam`, without `float_state_dict`.

    Args:
        params: Parameters of any shapes in float32, float16 or bfloat16, or dicts that define groups of them.
        lr: The learning rate: a number, or a tensor of one element. It is usually a third to a tenth of AdamW's.
        betas: The moment's share of the blend, and the moment's decay.
        weight_decay: Each step shrinks the weights by this share of the learning rate.
        **options: The [shared options][fused_ops.optim.SharedOptions].

    Raises:
        ArgumentError: If an option is out of range or unsupported, or a parameter is complex or float64.
    """

    _rule = ElementwiseRule(
        name="lion",
        state=[State("exp_avg")],
        settings=BETAS,
        formula=_formula,
        kernel=update_kernel("lion_update", revision=1),
    )
    _loader = _LionLoader

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float | Tensor = 0.0,
        **options: Unpack[SharedOptions],
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, **options)

    def _settings(self, group: ParamGroup) -> dict[str, Scheduled]:
        return betas_of(group)
