"""Adafactor, as Hugging Face's transformers has it."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_ops import torch_internals
from fused_ops.checks import is_number
from fused_ops.errors import ArgumentError
from fused_ops.ops import shards
from fused_ops.optim.adafactor import formula
from fused_ops.optim.adafactor.rule import ADAFACTOR
from fused_ops.optim.base import FusedOptimizer, SharedOptions
from fused_ops.optim.checkpoints import Loader
from fused_ops.optim.ema import EmaAccess
from fused_ops.optim.groups import ParamGroup, Scheduled, learning_rate_of, split_pair
from fused_ops.optim.in_backward import StepInBackward


def _refuse_shards(params: list[Tensor]) -> None:
    reason = "Its statistics would be those of one rank's shard. Use DDP, or AdamW8bit"
    if any(torch_internals.is_fsdp1(param) or shards.is_distributed(param) for param in params):
        raise ArgumentError(f"Adafactor cannot be used with FSDP or tensor parallelism. {reason}")


class _AdafactorLoader(Loader):
    def read_state(self, name: str, saved: dict[str, Any], param: Tensor, group: ParamGroup) -> dict[str, Any]:
        if is_number(saved.get("RMS")):  # as transformers starts it
            saved["RMS"] = torch.tensor(float(saved["RMS"]), device="cpu")
        return super().read_state(name, saved, param, group)


class Adafactor(EmaAccess, StepInBackward, FusedOptimizer):
    """Steps as `transformers.Adafactor` does, with its arguments and state keys, in a fixed number of launches.

    A matrix keeps a second moment for each row and each column, and not for each element. Its methods are those of
    `Adam`, without `float_state_dict`.

    Args:
        params: Parameters of any shapes in float32, float16 or bfloat16, or dicts that define groups of them.
        lr: The learning rate: a number, or a tensor of one element. It must be None with `relative_step`, and may
            be None if every group has its own.
        eps: What is added to the gradient's square, and the least scale for `scale_parameter`.
        clip_threshold: The largest root mean square of a tensor's update, before the learning rate.
        decay_rate: At step t, the second moments decay by `1 - t ** decay_rate`.
        beta1: Keep a moving average of the updates, with this decay.
        weight_decay: Each step shrinks the weights by this share of the learning rate.
        scale_parameter: Multiply the learning rate by the root mean square of the tensor's weights.
        relative_step: Take `min(0.01, 1 / sqrt(t))` for the learning rate.
        warmup_init: With `relative_step`, take `1e-6 * t` in place of 0.01.
        **options: The [shared options][fused_ops.optim.SharedOptions]. `state_dtype` is that of the average alone.

    Raises:
        ArgumentError: If an option is out of range or unsupported, or a parameter is sharded, complex or float64.
    """

    _rule = ADAFACTOR
    _loader = _AdafactorLoader

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float | Tensor = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **options: Unpack[SharedOptions],
    ) -> None:
        if lr is not None and relative_step:
            raise ArgumentError(f"lr is {lr!r}, but relative_step sets its own; expected relative_step=False")
        if warmup_init and not relative_step:
            raise ArgumentError("warmup_init is set; expected relative_step with it")
        defaults = {
            "lr": lr,
            "eps": eps,
            "clip_threshold": clip_threshold,
            "decay_rate": decay_rate,
            "beta1": beta1,
            "weight_decay": weight_decay,
            "scale_parameter": scale_parameter,
            "relative_step": relative_step,
            "warmup_init": warmup_init,
        }
        super().__init__(params, defaults, **options)

    def _settings(self, group: ParamGroup) -> dict[str, Scheduled]:
        if not (is_number(group["decay_rate"]) and group["decay_rate"] <= 0):
            raise ArgumentError(f"decay_rate is {group['decay_rate']!r}; expected a number of 0 or less")
        if is_number(group["clip_threshold"]) and group["clip_threshold"] == 0:
            raise ArgumentError("clip_threshold is 0; expected a number above 0")
        eps, least_rms = split_pair(group, "eps")
        return {
            "lr": 0.0 if group["relative_step"] else learning_rate_of(group),
            "beta1": 0.0 if group["beta1"] is None else group["beta1"],
            "eps": eps,
            "least_rms": least_rms,
            "clip_threshold": group["clip_threshold"],
            "decay_rate": group["decay_rate"],
            **{name: 1.0 if group[name] else 0.0 for name in ("scale_parameter", "relative_step", "warmup_init")},
        }

    def _check_defaults(self, defaults: ParamGroup) -> None:
        """Allows a learning rate of None, since every group may have its own."""
        super()._check_defaults(defaults | {"lr": 0.0} if defaults["lr"] is None else defaults)

    def _check_group(self, group: ParamGroup) -> None:
        _refuse_shards(group["params"])
        super()._check_group(group)

    def _fill_state(self, param: Tensor, group: ParamGroup, state: dict[str, Any]) -> None:
        _refuse_shards([param])  # a trainer may have sharded it since
        super()._fill_state(param, group, state)

    def _get_lr(self, group: ParamGroup, state: dict[str, Any]) -> Scheduled:
        """Returns a parameter's learning rate, for transformers' `AdafactorSchedule`."""
        return formula.learning_rate(self._settings(group), state["step"], state["RMS"])
