"""Adam and AdamW."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_ops.abi.adam import OPTIONAL_LISTS, Lists
from fused_ops.checks import check_tensor
from fused_ops.errors import ArgumentError
from fused_ops.ops import shards
from fused_ops.ops.adam.dispatch import adam_step_
from fused_ops.ops.adam.records import Control, Entries, Report
from fused_ops.ops.list_norms.squares import global_sum_of_squares, sum_of_squares
from fused_ops.optim import _adam_state, _ema_start, _options
from fused_ops.optim._base import FusedOptimizer
from fused_ops.optim._ema import EmaAccess
from fused_ops.optim._loss_scaling import LossScaling
from fused_ops.optim._options import ParamGroup

_Betas = tuple[float | Tensor, float | Tensor]


class _Active(NamedTuple):
    """The parameters that have gradients, of all groups."""

    params: list[Tensor]
    grads: list[Tensor]
    entries: Entries


class Adam(FusedOptimizer, EmaAccess):
    """`torch.optim.Adam`, with its arguments and its state layout, and six more options.

    max_grad_norm: clip the norm of all gradients together, and skip the step if it is not finite.
    ema_decay: keep a float32 moving average of the parameters.
    rounding: how bfloat16 is stored: "auto" or "stochastic", "kahan", or "nearest" as in torch.
    state_dtype: the moments' dtype. By default the parameter's, but float32 beside float16.
    seed: of the stochastic rounding.
    fused_unscale: unscale, and skip on overflow, inside the step. If false, a GradScaler does, as for torch's default.
    """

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
        max_grad_norm: float | None = None,
        ema_decay: float | Tensor | None = None,
        rounding: str = "auto",
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        fused_unscale: bool = True,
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
            "max_grad_norm": max_grad_norm,
            "ema_decay": ema_decay,
            "rounding": rounding,
            "state_dtype": state_dtype,
            "seed": seed,
            "ema_started": True,
        }
        _adam_state.checked_settings(_options.plain(defaults))
        super().__init__(params, defaults, fused_unscale)
        self._placeholders = _ema_start.Placeholders()
        # A dict, because torch.compile loses assignments to an optimizer's attributes.
        self._last_step: dict[str, Tensor | None] = dict.fromkeys(Report._fields)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm, before clipping, on the device. None without `max_grad_norm`."""
        return self._last_step["grad_norm"]

    @property
    def step_skipped(self) -> Tensor | None:
        """Whether the last step was skipped, on the device. None if it had no gradients."""
        return self._last_step["skipped"]

    def _check_group(self, group: ParamGroup) -> None:
        _adam_state.checked_settings(group)

    def _loaded_state(self, name: str, saved: dict[str, Any], param: Tensor, group: ParamGroup) -> dict[str, Any]:
        state = _adam_state.loaded_state(name, saved, param, group)
        if not group["ema_started"] or self._placeholders.is_one(param, state):
            state.pop("ema", None)
        return state

    def _loaded_groups(self, groups: list[ParamGroup], checkpoint: dict[str, Any]) -> list[ParamGroup]:
        _adam_state.refuse_foreign_state(checkpoint)
        return groups

    def state_dict(self) -> dict[str, Any]:
        self._warn_if_swapped()
        self._placeholders.note(self.param_groups, self.state)
        return super().state_dict()

    def __getstate__(self) -> dict[str, Any]:
        self._warn_if_swapped()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._last_step = dict.fromkeys(Report._fields)
        self._placeholders = _ema_start.Placeholders()
        # A group added after loading must share the loaded limit.
        self.defaults["max_grad_norm"] = self.param_groups[0]["max_grad_norm"]

    def _init_group(self) -> None:
        """Fills in missing state. torch.compile runs a method of this name eagerly, so one graph serves all steps."""
        self._placeholders.settle(self.state)
        for group in self.param_groups:
            for index, param in enumerate(group["params"]):
                if param.grad is not None:
                    check_tensor(f"the gradient of params[{index}]", param.grad)
                    _adam_state.fill_state(param, group, self.state[param])

    def _active(self) -> _Active:
        params: list[Tensor] = []
        grads: list[Tensor] = []
        groups: list[int] = []
        numbers: list[int] = []
        owners: dict[str, list[int]] = {name: [] for name in OPTIONAL_LISTS}
        first = 0  # the number of the group's first parameter
        for index, group in enumerate(self.param_groups):
            members = group["params"]
            own_grads = [param.grad for param in members]
            own_numbers: Sequence[int] = range(first, first + len(members))
            first += len(members)
            if not all([grad is not None for grad in own_grads]):  # noqa: C419 (a list is faster)
                kept = [place for place, grad in enumerate(own_grads) if grad is not None]
                members, own_grads, own_numbers = ([one[k] for k in kept] for one in (members, own_grads, own_numbers))
            places = range(len(params), len(params) + len(members))
            params.extend(members)
            grads.extend(own_grads)
            groups.extend([index] * len(members))
            numbers.extend(own_numbers)
            if group["amsgrad"]:
                owners["max_exp_avg_sqs"].extend(places)
            if group["ema_decay"] is not None:
                owners["emas"].extend(places)
            if group["rounding"] == "kahan":
                owners["compensations"].extend([k for k in places if _adam_state.is_compensated(params[k], group)])
        entries = Entries(groups=groups, numbers=numbers, offsets=[0] * len(params), owners=owners)
        return _Active(params=params, grads=grads, entries=entries)

    def _states_of(self, params: list[Tensor]) -> list[dict[str, Any]]:
        """Hashing a tensor runs Python, so state that is in the order of the parameters is not looked up."""
        is_eager = not torch.compiler.is_compiling()
        if is_eager and len(params) == len(self.state) and all(map(operator.is_, params, self.state)):
            return list(self.state.values())
        return [self.state[param] for param in params]

    def _lists(self, active: _Active) -> Lists:
        states, owners = self._states_of(active.params), active.entries.owners
        return Lists(
            params=active.params,
            grads=active.grads,
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            steps=[state["step"] for state in states],
            max_exp_avg_sqs=[states[place]["max_exp_avg_sq"] for place in owners["max_exp_avg_sqs"]],
            emas=[states[place]["ema"] for place in owners["emas"]],
            compensations=[states[place]["compensation"] for place in owners["compensations"]],
        )

    def _gather(self) -> tuple[Lists, Entries]:
        if torch.compiler.is_compiling():
            self._init_group()
        active = self._active()
        try:
            return self._lists(active), active.entries
        except KeyError:  # cheaper than looking for missing state on every step
            self._init_group()
            return self._lists(active), active.entries

    def _max_grad_norm(self) -> float | None:
        limits = [group["max_grad_norm"] for group in self.param_groups]
        if any(limit != limits[0] for limit in limits):
            raise ArgumentError(f"the groups have max_grad_norm {limits}; expected one value, as it covers them all")
        return limits[0]

    def _update(self, scaling: LossScaling) -> None:
        """The gradients are left as they are."""
        if self._swapped:
            raise RuntimeError("step() was called inside swap_ema(), while the model holds the averages")
        groups = [_adam_state.checked_settings(group) for group in self.param_groups]
        max_norm = self._max_grad_norm()
        is_eager = not torch.compiler.is_compiling()
        if is_eager:
            self._placeholders.settle(self.state)
        for group in self.param_groups:
            _ema_start.mark_start(group, is_eager and not self.state)
        lists, entries = self._gather()
        if not lists.params:
            self._last_step.update(dict.fromkeys(Report._fields))
            return
        grad_scale, found_inf = scaling
        squares, wrappers = None, []
        if shards.any_distributed(lists.params):
            grads = list(map(shards.placed_like, lists.grads, lists.params))
            if max_norm is not None:
                squares = global_sum_of_squares(grads, grad_scale)
            wrappers = list(lists.params)
            entries = entries._replace(offsets=list(map(shards.element_offset, lists.params)))
            lists = Lists(*[list(map(shards.local, tensors)) for tensors in lists._replace(grads=grads)])
        elif max_norm is not None:
            squares = sum_of_squares(lists.grads, grad_scale)

        skipped = torch.empty((), dtype=torch.bool, device=lists.params[0].device)
        grad_norm = None if squares is None else torch.empty_like(skipped, dtype=torch.float32)
        report = Report(skipped=skipped, grad_norm=grad_norm)
        control = Control(
            count_steps=True, max_norm=float(max_norm or 0), squares=squares, grad_scale=grad_scale, found_inf=found_inf
        )
        adam_step_(lists, entries, groups, control, report)
        if wrappers and is_eager:
            torch.autograd.graph.increment_version(wrappers)
        self._last_step["skipped"], self._last_step["grad_norm"] = skipped, grad_norm


class AdamW(Adam):
    """`torch.optim.AdamW`, with its arguments and its state layout. The six further options are `Adam`'s."""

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
        max_grad_norm: float | None = None,
        ema_decay: float | Tensor | None = None,
        rounding: str = "auto",
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        fused_unscale: bool = True,
    ) -> None:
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
            max_grad_norm=max_grad_norm,
            ema_decay=ema_decay,
            rounding=rounding,
            state_dtype=state_dtype,
            seed=seed,
            fused_unscale=fused_unscale,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # as torch does, even for a checkpoint of Adam's
            group["decoupled_weight_decay"] = True
