"""onert-micro's Adam, which sums gradients over several backward passes before it updates."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_ops.checks import check_shape
from fused_ops.errors import ArgumentError
from fused_ops.ops import shards
from fused_ops.ops.adam.rule import ONERT_ADAM
from fused_ops.ops.foreach.accumulate import accumulate_
from fused_ops.ops.steps.dispatch import step_
from fused_ops.ops.steps.groups import Group
from fused_ops.ops.steps.records import Control, Entries, Lists, Report
from fused_ops.optim import _checkpoints, _left_behind, _options
from fused_ops.optim._base import FusedOptimizer, check_parameter
from fused_ops.optim._checkpoints import MOMENTS
from fused_ops.optim._loss_scaling import LossScaling
from fused_ops.optim._options import ParamGroup
from fused_ops.runtime import memory
from fused_ops.runtime.scope import is_dry_run

_ROWS = ("all", "upper", "lower")
_ROUNDINGS = ("nearest", "stochastic", "auto")
_HELD_SUMS = "held sums"
_HOST = torch.device("cpu")


def _trained(tensor: Tensor, group: ParamGroup) -> Tensor:
    if group["rows"] == "all":
        return tensor
    memory.check_copyable("a parameter or its gradient", tensor)
    half = tensor.shape[0] // 2
    return tensor[:half] if group["rows"] == "upper" else tensor[half:]


def _settings(group: ParamGroup) -> Group:
    rounding = group.get("rounding", "auto")
    if rounding not in _ROUNDINGS:
        raise ArgumentError(f"rounding is {rounding!r}; expected one of {', '.join(_ROUNDINGS)}")
    lacking = {"rounding": rounding, "seed": 0, "state_dtype": None, "weight_decay": 0.0, "ema_decay": None}
    options: ParamGroup = {name: group[name] for name in ("lr", "initial_lr", "seed") if name in group}
    return _options.checked_settings(
        {**lacking, **options}, ONERT_ADAM, {**_options.betas(group), "eps": group["eps"]}, ()
    )


class AccumulatingAdam(FusedOptimizer):
    """This is the Adam of onert-micro, Samsung's runtime for microcontrollers. It sums gradients before it updates.

    A step is `p -= lr * m_hat / sqrt(v_hat + eps)`, on the sum of the gradients taken since the last step.

    The group option `rows` trains `"all"` of dimension 0, its `"upper"` half or its `"lower"` half. Moments and sums
    are float32, and cover those rows only. The one step counter is `param_groups[0]["step"]`.

    Args:
        params: Parameters of any shapes in float32, float16 or bfloat16, or dicts that define groups of them.
        lr: The learning rate: a number, or a tensor of one element.
        betas: The decays of the two moments.
        eps: Added to the second moment, inside the root.
        rows: The default of that group option.
        rounding: How bfloat16 is stored: `"auto"` or `"stochastic"`; or `"nearest"`, which loses small updates.
        seed: The seed of the stochastic rounding.
        fused_unscale: Unscale, and skip on overflow, inside the step. If false, a GradScaler does both.

    Raises:
        ArgumentError: If an option is out of range, or a parameter is complex or float64.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float | Tensor = 1e-7,
        *,
        rows: str = "all",
        rounding: str = "auto",
        seed: int = 0,
        fused_unscale: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "rows": rows}
        # Only where they are set: a distributed checkpoint loads only if it has every key that the groups have.
        if (rounding, seed) != ("auto", 0):
            defaults |= {"rounding": rounding, "seed": seed}
        super().__init__(params, defaults, fused_unscale)
        self.full_reset()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A scaler cannot see held sums. Told to leave its work to the step, it shows itself, and is refused."""
        return self._fused_unscale or self._holds_sums()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        del self.defaults["differentiable"]  # torch adds it, and the constructor does not take it

    def state_dict(self) -> dict[str, Any]:
        """Returns the moments, any held sums and the options. The result loads under `weights_only=True`."""
        checkpoint = super().state_dict()
        for index, group in enumerate(checkpoint["param_groups"]):
            contents = [name for name in ("rounding", "seed") if name in group]
            if index == 0 and self._holds_sums():
                contents.append(_HELD_SUMS)
            group["rows"] = _left_behind.with_contents(group["rows"], contents)
        return checkpoint

    def _loaded_options(self, own: ParamGroup, saved: ParamGroup) -> ParamGroup:
        options = own | saved
        return options | {"rows": _left_behind.without_contents(options["rows"])}

    def _check_group(self, group: ParamGroup) -> None:
        _settings(group)
        if group["rows"] not in _ROWS:
            raise ArgumentError(f"rows is {group['rows']!r}; expected one of {', '.join(_ROWS)}")
        if group["rows"] != "all" and any(p.dim() == 0 or shards.is_distributed(p) for p in group["params"]):
            raise ArgumentError(f"rows is {group['rows']!r}; expected 'all' for a scalar or sharded parameter")

    def _loaded_state(self, name: str, saved: dict[str, Any], param: Tensor, group: ParamGroup) -> dict[str, Any]:
        rows, state = _trained(param, group), dict(saved)
        for key in saved.keys() & {*MOMENTS, "grad_sum"}:
            state[key] = _checkpoints.state_like(f"in {name}, the saved {key}", saved[key], rows, torch.float32)
        return state

    def _loaded_groups(self, groups: list[ParamGroup], checkpoint: dict[str, Any]) -> list[ParamGroup]:
        """The one count goes with all the moments, so neither may come without the other."""
        saved_groups, name = checkpoint["param_groups"], "the checkpoint's param_groups[0]"
        keys = [key for group in saved_groups for key in group["params"] if checkpoint["state"].get(key)]
        has_sums = any("grad_sum" in checkpoint["state"][key] for key in keys)
        for group in saved_groups:
            _left_behind.check_contents(group.get("rows"), [*group, _HELD_SUMS] if has_sums else group)
        if keys:
            _checkpoints.check_keys(name, saved_groups[0], ("step",))
        count = _checkpoints.step_count(f"in {name}, step", saved_groups[0].get("step", 0), torch.int64, _HOST)
        if count > 0:
            if not keys:
                raise ArgumentError(f"the checkpoint is at step {count.item()}, but lacks exp_avg and exp_avg_sq")
            for key in keys:
                _checkpoints.check_keys(_checkpoints.state_name(key), checkpoint["state"][key], MOMENTS)
        return [groups[0] | {"step": count}, *groups[1:]]

    def _members(self) -> Iterator[tuple[int, ParamGroup, Tensor]]:
        for index, group in enumerate(self.param_groups):
            for param in group["params"]:
                yield index, group, param

    def _pending(self, group: ParamGroup, param: Tensor) -> Tensor:
        return shards.local(_trained(shards.placed_like(param.grad, param), group))

    def _init_group(self) -> None:
        """Moments are made on first use. torch.compile runs a method of this name eagerly."""
        for group in self.param_groups:
            self._check_group(group)
        for index, (_, group, param) in enumerate(self._members()):
            if param.grad is not None:
                check_parameter(f"the gradient of params[{index}]", param.grad)
                rows, state = _trained(param, group), self.state[param]
                for name in MOMENTS:
                    if name not in state:
                        state[name] = torch.zeros_like(rows, dtype=torch.float32)
                    check_shape(f"{name} of params[{index}]", state[name].shape, rows.shape)

    def _holds_sums(self) -> bool:
        return any("grad_sum" in state for state in self.state.values())

    @torch.no_grad()
    def accumulate(self) -> None:
        """Adds each `.grad` to its held sum, and sets it to None.

        Raises:
            ArgumentError: If a gradient does not suit its parameter.
        """
        self._init_group()
        taken = [(group, param) for _, group, param in self._members() if param.grad is not None]
        held = ["grad_sum" in self.state[param] for _, param in taken]
        sums = [
            self.state[param]["grad_sum"] if is_held else torch.empty_like(_trained(param, group), dtype=torch.float32)
            for (group, param), is_held in zip(taken, held, strict=True)
        ]
        if taken:
            accumulate_([shards.local(total) for total in sums], [self._pending(*pair) for pair in taken], held)
        if is_dry_run():
            return
        for (_, param), total in zip(taken, sums, strict=True):
            self.state[param]["grad_sum"] = total
            param.grad = None

    def _gather(self) -> tuple[Lists, Entries]:
        """Gathers the lists of the parameters that have a sum or a gradient. The steps are left out."""
        params, grads, states, groups, offsets = [], [], [], [], []
        for index, group, param in self._members():
            state = self.state.get(param, {})
            if "grad_sum" in state or param.grad is not None:
                params.append(shards.local(_trained(param, group)))
                grads.append(shards.local(state["grad_sum"]) if "grad_sum" in state else self._pending(group, param))
                states.append(state)
                groups.append(index)
                offsets.append(shards.element_offset(param))
        moments = {f"{key}s": [shards.local(state[key]) for state in states] for key in MOMENTS}
        lists = {"params": params, "grads": grads, **moments}
        return lists, Entries(groups=groups, offsets=offsets, owners={})

    def _update(self, scaling: LossScaling) -> None:
        """Takes any pending `.grad` too, and drops the sums."""
        self._init_group()
        grad_scale, found_inf = scaling
        if self._holds_sums():
            if found_inf is not None:
                raise ArgumentError("a GradScaler cannot check or unscale held sums; let gradients add up in .grad")
            self.accumulate()
        lists, entries = self._gather()
        if found_inf is not None:
            memory.check_copyable("found_inf", found_inf)
        if lists["params"] and (found_inf is None or not found_inf):
            counter = self.param_groups[0]["step"]
            memory.check_copyable("step", counter, written=True)
            lists = {**lists, "steps": [counter + 1] * len(lists["params"])}
            groups = [_settings(group) for group in self.param_groups]
            step_(ONERT_ADAM, lists, entries, groups, Control(grad_scale=grad_scale), Report())
            counter.add_(not is_dry_run())
        if is_dry_run():
            return
        self.reset()
        for _, _, param in self._members():
            param.grad = None

    def reset(self) -> None:
        """Drop the held sums."""
        for state in self.state.values():
            state.pop("grad_sum", None)

    def full_reset(self) -> None:
        """Drop the sums, the moments and the step count."""
        self.state.clear()
        self.param_groups[0]["step"] = torch.zeros((), dtype=torch.int64, device=_HOST)

    @property
    def is_reset(self) -> bool:
        """Returns whether there are no moments."""
        return not all(any(name in state for state in self.state.values()) for name in MOMENTS)
