"""Adam, AdamW and AdamW8bit."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_ops.errors import ArgumentError
from fused_ops.optim import checkpoints
from fused_ops.optim.adam import bitsandbytes, coded_state
from fused_ops.optim.adam.rule import ADAM
from fused_ops.optim.base import FusedOptimizer, SharedOptions
from fused_ops.optim.checkpoints import Loader
from fused_ops.optim.ema import EmaAccess
from fused_ops.optim.groups import ParamGroup, Scheduled, betas_of, dtype_named, zero_if_rounded_below
from fused_ops.optim.in_backward import StepInBackward
from fused_ops.optim.rule import Step
from fused_ops.optim.state import add_state, fill_state

_Betas = tuple[float | Tensor, float | Tensor]


class _AdamLoader(Loader):
    def read_options(self, own: ParamGroup, saved: ParamGroup) -> ParamGroup:
        """Keeps an 8-bit optimizer 8-bit, so that it still fits in memory."""
        options = super().read_options(own, saved)
        return options | {"state_dtype": torch.int8} if own["state_dtype"] == torch.int8 else options

    def read_state(self, name: str, saved: dict[str, Any], param: Tensor, group: ParamGroup) -> dict[str, Any]:
        if bitsandbytes.is_theirs(saved):
            saved = bitsandbytes.converted(name, saved, param, group)
        coded = coded_state.from_saved(name, saved, param, group)
        if coded is None:
            return super().read_state(name, saved, param, group)
        return checkpoints.loaded_state((), name, coded, param, group)

    def check_foreign_state(self, name: str, saved: dict[str, Any], param: Tensor) -> None:
        if not bitsandbytes.is_theirs(saved):
            super().check_foreign_state(name, saved, param)

    def finish_groups(self, groups: list[ParamGroup], checkpoint: dict[str, Any]) -> list[ParamGroup]:
        if any(map(bitsandbytes.is_theirs, checkpoint["state"].values())):  # its groups do not say so
            groups = [group | {"decoupled_weight_decay": True} for group in groups]
        return super().finish_groups(groups, checkpoint)


class _AdamWLoader(_AdamLoader):
    def read_options(self, own: ParamGroup, saved: ParamGroup) -> ParamGroup:
        options = super().read_options(own, saved)
        if not options["decoupled_weight_decay"] and own["decoupled_weight_decay"] and options["weight_decay"] != 0:
            raise ArgumentError(
                "the checkpoint's weight_decay is an L2 penalty, and AdamW's is decoupled. Load it into Adam, or set "
                "decoupled_weight_decay in its groups"
            )
        return options | {"decoupled_weight_decay": own["decoupled_weight_decay"]}


class Adam(EmaAccess, StepInBackward, FusedOptimizer):
    """Steps as `torch.optim.Adam` does, in two launches, with its arguments and state layout, and more options.

    Args:
        params: Parameters of any shapes in float32, float16 or bfloat16, or dicts that define groups of them.
        lr: The learning rate: a number, or a tensor of one element.
        betas: The decays of the two moments.
        eps: Added to the root of the second moment.
        weight_decay: The L2 penalty, which is added to the gradient unless it is decoupled.
        amsgrad: Divide by the largest second moment so far.
        foreach: Accepted, and changes nothing.
        maximize: Step along the gradient, not against it.
        capturable: Accepted, and changes nothing.
        differentiable: Must be false.
        fused: Accepted, and changes nothing.
        decoupled_weight_decay: Decay the weights as AdamW does.
        **options: The [shared options][fused_ops.optim.SharedOptions].

    Raises:
        ArgumentError: If an option is out of range or unsupported, or a parameter is complex or float64.
    """

    _rule = ADAM
    _loader = _AdamLoader
    _state_dtypes = (torch.float32, torch.bfloat16, torch.int8)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: _Betas = (0.9, 0.999),
        eps: float | Tensor = 1e-8,
        weight_decay: float | Tensor = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[SharedOptions],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "foreach": foreach,
            "maximize": maximize,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults, **options)

    def _settings(self, group: ParamGroup) -> dict[str, Scheduled]:
        if group["differentiable"]:
            raise ArgumentError("differentiable=True is not supported: autograd cannot see into the fused step")
        if group["amsgrad"] and dtype_named(group["state_dtype"]) == torch.int8:
            raise ArgumentError(
                "amsgrad is not supported with 8-bit moments: a maximum would keep every upward rounding"
            )
        settings = {**betas_of(group), "eps": group["eps"], "sign": -1 if group["maximize"] else 1}
        if not group["decoupled_weight_decay"]:
            settings["l2"], settings["weight_decay"] = zero_if_rounded_below("weight_decay", group["weight_decay"]), 0.0
        return settings

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        coded_state.refuse_fsdp1(group["params"], group)

    def _fill_state(self, param: Tensor, group: ParamGroup, state: dict[str, Any]) -> None:
        coded_state.fill(param, group, state)
        floats = [one for one in ADAM.state if one.is_optional or not coded_state.is_coded(state)]
        fill_state(floats, param, group, state)

    def _add_state(self, step: Step, states: Sequence[dict[str, Any]]) -> bool:
        """Tries float moments first, since that is quicker. State may have been coded under earlier options."""
        wants_codes = any(group["state_dtype"] == torch.int8 for group in self.param_groups)
        if not wants_codes and not torch.compiler.is_compiling() and add_state(step, ADAM.state, states):
            return True
        return coded_state.add_to_step(step, states)

    def _needed_whole(self, step: Step) -> list[int]:
        coded = step.owners.get("units", ())
        return [entry for entry in coded if coded_state.shards_cut_blocks(step.lists["params"][entry])]

    def state_dict(self) -> dict[str, Any]:
        """Returns the state and the options, as torch does. The result loads under `weights_only=True`.

        Raises:
            RuntimeError: Inside `swap_ema()`, where the rest of a checkpoint would hold the averages for weights.
        """
        for group in self.param_groups:
            for param in group["params"]:
                if coded_state.has_assigned_floats(self.state.get(param, {})):
                    coded_state.take_assigned_floats(self.state[param], param, group["eps"])
        return super().state_dict()

    def float_state_dict(self) -> dict[str, Any]:
        """Returns a `state_dict()` that torch's optimizer can load: any 8-bit moments are given as float32.

        Those are new tensors, of 8 bytes a parameter. They are on the CPU, unless the parameter is sharded.
        """
        checkpoint = self.state_dict()
        for own, saved in zip(self.param_groups, checkpoint["param_groups"], strict=True):
            if own["state_dtype"] == torch.int8:
                saved["state_dtype"] = None
            for param, key in zip(own["params"], saved["params"], strict=True):
                if coded_state.is_coded(checkpoint["state"].get(key, {})):
                    checkpoint["state"][key] = coded_state.with_floats(checkpoint["state"][key], param)
        return checkpoint


class AdamW(Adam):
    """Steps as `torch.optim.AdamW` does, in two launches, with its arguments and state layout, and more options.

    Its methods are those of `Adam`.

    Args:
        params: Parameters of any shapes in float32, float16 or bfloat16, or dicts that define groups of them.
        lr: The learning rate: a number, or a tensor of one element.
        betas: The decays of the two moments.
        eps: Added to the root of the second moment.
        weight_decay: Each step shrinks the weights by this share of the learning rate.
        amsgrad: Divide by the largest second moment so far.
        maximize: Step along the gradient, not against it.
        foreach: Accepted, and changes nothing.
        capturable: Accepted, and changes nothing.
        differentiable: Must be false.
        fused: Accepted, and changes nothing.
        decoupled_weight_decay: Must be true. It is accepted so that `defaults` can be passed back in.
        **options: The [shared options][fused_ops.optim.SharedOptions].

    Raises:
        ArgumentError: If an option is out of range or unsupported, or a parameter is complex or float64.
    """

    _loader = _AdamWLoader

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: _Betas = (0.9, 0.999),
        eps: float | Tensor = 1e-8,
        weight_decay: float | Tensor = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = True,
        **options: Unpack[SharedOptions],
    ) -> None:
        if not decoupled_weight_decay:
            raise ArgumentError("decoupled_weight_decay is False; expected True. For an L2 penalty, use Adam")
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            **options,
        )


class AdamW8bit(AdamW):
    """This is `AdamW` with `state_dtype=torch.int8`, under the name that trainers look for.

    Args:
        params: As for `AdamW`. Tensors of fewer than 4,096 elements keep float32 moments.
        lr: The learning rate: a number, or a tensor of one element.
        betas: The decays of the two moments.
        eps: Added to the root of the second moment.
        weight_decay: Each step shrinks the weights by this share of the learning rate.
        amsgrad: Must be false.
        state_dtype: Must be `torch.int8`, or its name.
        **options: The other keyword arguments of `AdamW`.

    Raises:
        ArgumentError: With `amsgrad` or another `state_dtype`, and wherever `AdamW` does.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: _Betas = (0.9, 0.999),
        eps: float | Tensor = 1e-8,
        weight_decay: float | Tensor = 1e-2,
        amsgrad: bool = False,
        *,
        state_dtype: torch.dtype | str = torch.int8,
        **options: Any,
    ) -> None:
        if dtype_named(state_dtype) != torch.int8:
            raise ArgumentError(f"state_dtype is {state_dtype!r}; expected torch.int8. For another, use AdamW")
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, state_dtype=state_dtype, **options)
