"""Reads a state dict that is being loaded. Every check comes before the optimizer is changed.

torch's own planner for distributed checkpoints reads only the keys that the loading optimizer already has, and casts
each tensor to the dtype that it has there. So a checkpoint names its other contents in the value of an option that
every optimizer of its class has, and a load that has left some behind is refused.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops.checks import FLOATS, check_dtype, check_shape, check_tensor, is_number
from fused_ops.errors import ArgumentError
from fused_ops.optim import blank_state
from fused_ops.optim.groups import ParamGroup, with_plain_values
from fused_ops.optim.rule import Rule, State
from fused_ops.optim.state import SHARED_DTYPES, dtypes_by_key, float_dtype, required_keys, template_for
from fused_ops.runtime import memory

ADVICE = "Load a distributed checkpoint with planner=fused_ops.optim.load_planner()"
_WITH = ", with "
MOMENTS = ("exp_avg", "exp_avg_sq")
ANY_FLOAT = (*FLOATS, torch.float64)
# Our planner gives every group this key. It lists the parameters that the saved group did not have.
MISPLACED = "misplaced_params"
# A group that has one of these options is of a rule that reads it. Some warm-ups write "momentum" to any group.
_RULE_OPTIONS = (
    *("amsgrad", "betas", "beta1", "decay_rate", "ema_decay", "rows"),
    *("beta2_decay", "centered", "etas", "lambd", "lr_decay", "momentum_decay", "nesterov", "rho"),
)
# Other libraries' rules differ from ours where one of these is set.
_RULE_SWITCHES = ("caution", "corrected_weight_decay", "eps", "fixed_decay", "maximize", "weight_decay")


def check_keys(name: str, value: Any, keys: Sequence[str]) -> None:
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{name} is of type {type(value).__name__}; expected a dict")
    if missing := [key for key in keys if key not in value]:
        raise ArgumentError(f"{name} lacks {' and '.join(missing)}; it has the keys {list(value)!r:.200}")


def _check_layout(checkpoint: Mapping[str, Any], own_groups: Sequence[ParamGroup]) -> None:
    """Checks that every parameter is listed once, and that all saved state belongs to one of them."""
    check_keys("the checkpoint", checkpoint, ("state", "param_groups"))
    check_keys("the checkpoint's state", checkpoint["state"], ())
    groups = checkpoint["param_groups"]
    if not isinstance(groups, Sequence):
        raise ArgumentError(f"the checkpoint's param_groups is of type {type(groups).__name__}; expected a list")
    for index, group in enumerate(groups):
        check_keys(f"the checkpoint's param_groups[{index}]", group, ("params",))
        if not isinstance(group["params"], Sequence):
            raise ArgumentError(f"the checkpoint's param_groups[{index}] has params that are not a list")
        if misplaced := group.get(MISPLACED):
            raise ArgumentError(f"the checkpoint's param_groups[{index}] lacks the parameters {misplaced!r:.200}")
    sizes, own_sizes = [len(group["params"]) for group in groups], [len(group["params"]) for group in own_groups]
    if sizes != own_sizes:
        raise ArgumentError(f"the checkpoint's parameter groups have sizes {sizes}; expected {own_sizes}")
    listed = {key for group in groups for key in group["params"]}
    if len(listed) != sum(sizes):
        raise ArgumentError("the checkpoint's groups list a parameter twice; expected each once")
    for key, saved in checkpoint["state"].items():
        if key in listed:
            check_keys(state_name(key), saved, ())
        elif isinstance(saved, Mapping) and any(name in saved for name in ("step", *MOMENTS)):
            raise ArgumentError(f"{state_name(key)} belongs to no parameter in the checkpoint's groups")


def _check_rule(optimizer: torch.optim.Optimizer, own: ParamGroup, saved: ParamGroup) -> None:
    """Refuses a group of another update rule. Its state may have the right keys, but its rate would be far off."""
    kind = type(optimizer).__name__
    unknown = [name for name in _RULE_OPTIONS if name in saved and name not in own]
    unknown += [
        name for name in _RULE_SWITCHES if name not in optimizer.defaults and saved.get(name) and not own.get(name)
    ]
    if unknown:
        raise ArgumentError(f"the checkpoint is of another optimizer: it has {unknown[0]}, which {kind} does not take")
    if "betas" in saved and "eps" in own and not saved.keys() & {"eps", "amsgrad", "rows"}:
        raise ArgumentError(f"the checkpoint is of another optimizer: it has betas but no eps, unlike {kind}")
    if "decoupled_weight_decay" in saved and "eps" in own and "amsgrad" not in saved:  # it has all of Adam's state
        raise ArgumentError(f"the checkpoint is of another optimizer: it has the options of RAdam, not of {kind}")


def state_name(key: object) -> str:
    return f"the checkpoint's state[{key!r}]"


def step_count(name: str, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a copy of a saved count. Old checkpoints hold a Python number."""
    number = value
    if isinstance(value, Tensor) and value.numel() == 1 and value.layout == torch.strided:
        memory.check_copyable(name, value)
        number = value.item() if memory.parts(value) else 0
    if not is_number(number) or not 0 <= number < math.inf:
        raise ArgumentError(f"{name} is {value!r:.80}; expected one number, of 0 or more")
    if isinstance(value, Tensor):
        return value.to(device, dtype, copy=True)
    return torch.tensor(float(value), dtype=torch.float64, device="cpu").to(dtype).to(device)


def check_saved(
    name: str, value: Any, shape: Sequence[int], device: torch.device, dtypes: Sequence[torch.dtype] = ANY_FLOAT
) -> None:
    check_tensor(name, value)
    check_dtype(name, value.dtype, dtypes)
    check_shape(name, value.shape, shape)
    if value.is_meta and device.type != "meta":
        raise ArgumentError(f"{name} is a meta tensor; expected one with values")
    memory.check_copyable(name, value)


def state_like(name: str, value: Any, model: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `value` with the device and memory order of `model`, so that no step has to copy it."""
    check_saved(name, value, model.shape, model.device)
    is_alike = (value.device, value.dtype, value.stride()) == (model.device, dtype, model.stride())
    if is_alike and not memory.is_lazy(value):
        return value
    return torch.empty_like(model, dtype=dtype).copy_(value)


def with_contents(value: str, contents: Iterable[str]) -> str:
    """Returns the option's value for a checkpoint, such as "auto, with max_tensor_norm"."""
    return _WITH.join([value, *contents])


def without_contents(value: Any) -> Any:
    return value.split(_WITH)[0] if isinstance(value, str) else value


def check_contents(value: Any, arrived: Iterable[str]) -> None:
    """Refuses a checkpoint whose option names contents that have not arrived."""
    if missing := set(str(value).split(_WITH)[1:]).difference(arrived):
        raise ArgumentError(f"the checkpoint was saved with {min(missing)}, which the load left out. {ADVICE}")


def loaded_state(
    declared: Sequence[State], name: str, saved: dict[str, Any], param: Tensor, group: ParamGroup
) -> dict[str, Any]:
    """Returns one parameter's saved state, checked, and with the device, dtypes and layout that a step needs.

    State that only an option needs may be missing, since the option may be new. The next step makes it.
    """
    state, by_key = dict(saved), {one.key: one for one in declared}
    if not group.get("ema_started", True):  # how release 0.2 marked a blank average
        state.pop("ema", None)
    for key, value in state.items():
        label = f"in {name}, the saved {key}"
        if key == "step":
            state[key] = step_count(label, value, torch.float32, param.device)
        elif key in SHARED_DTYPES:
            state[key] = state_like(label, value, param, SHARED_DTYPES[key])
        elif key in by_key:
            # State saved in float32 stays so unless the group says otherwise.
            is_wide = getattr(value, "dtype", None) == torch.float32 and group["state_dtype"] is None
            dtype = torch.float32 if is_wide else float_dtype(by_key[key], param, group)
            state[key] = state_like(label, value, template_for(by_key[key], param), dtype)
    return state


class Loading(NamedTuple):
    """Holds one parameter, with the state that it has and the state that it is to get."""

    param: Tensor
    own: dict[str, Any]
    saved: dict[str, Any]


def _form(state: dict[str, Any]) -> dict[str, torch.dtype | None]:
    return {key: getattr(value, "dtype", None) for key, value in state.items()}


class Loader:
    """Reads one checkpoint for an optimizer. A rule that has formats of its own overrides the methods.

    `is_blank` says that the optimizer's state was made only for a distributed load to write into.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, rule: Rule, is_blank: bool) -> None:
        self.optimizer, self.rule, self.is_blank = optimizer, rule, is_blank
        self.state: dict[Tensor, dict[str, Any]] = {}  # as it has been read, by parameter

    def read(self, checkpoint: dict[str, Any], check_group: Callable[[ParamGroup], None]) -> dict[str, Any]:
        """Reads the parameters' state into `state`, since torch would cast it. Returns the rest, for torch to load."""
        _check_layout(checkpoint, self.optimizer.param_groups)
        groups, remaining = [], dict(checkpoint["state"])
        for own, saved in zip(self.optimizer.param_groups, checkpoint["param_groups"], strict=True):
            _check_rule(self.optimizer, own, saved)
            group = self.read_options(own, with_plain_values(saved))
            group.pop(MISPLACED, None)
            for name, value in saved.items():
                if isinstance(value, Tensor) and isinstance(own.get(name), Tensor):
                    group[name] = value.to(own[name].device)
            check_group(group | {"params": own["params"]})
            groups.append(group)
            for param, key in zip(own["params"], saved["params"], strict=True):
                if saved_state := remaining.pop(key, None):
                    self.state[param] = self.read_state(state_name(key), dict(saved_state), param, group)
        return checkpoint | {"state": remaining, "param_groups": self.finish_groups(groups, checkpoint)}

    def read_options(self, own: ParamGroup, saved: ParamGroup) -> ParamGroup:
        """Returns a group's new options. Saved ones replace the constructor's, but for shared ones that were off."""
        were_off = [name for name in ("max_grad_norm", "max_tensor_norm") if not saved.get(name)]
        were_off += [name for name in ("ema_decay", "state_dtype") if saved.get(name) is None]
        options = own | saved | {name: own[name] for name in were_off if own.get(name) is not None}
        return options | {"rounding": without_contents(options["rounding"])}

    def read_state(self, name: str, saved: dict[str, Any], param: Tensor, group: ParamGroup) -> dict[str, Any]:
        """Returns one parameter's new state. `name` is how errors call it."""
        required = required_keys(self.rule, param)
        # Zero moments under a late step count would give updates of many times the learning rate.
        if saved.keys() & set(required):
            check_keys(name, saved, required)
        state = loaded_state(self.rule.state, name, saved, param, group)
        blank_state.refuse_blank_moments(name, state)
        return state

    def finish_groups(self, groups: list[ParamGroup], checkpoint: dict[str, Any]) -> list[ParamGroup]:
        """Makes the checks that need the whole checkpoint, and returns the groups to load."""
        for own, saved, loaded in zip(self.optimizer.param_groups, checkpoint["param_groups"], groups, strict=True):
            members = []
            for param, key in zip(own["params"], saved["params"], strict=True):
                state = checkpoint["state"].get(key) or {}
                members.append(Loading(param, own=self.optimizer.state.get(param, {}), saved=state))
                # In a checkpoint of ours, state that has none of the rule's keys is the user's own notes.
                if state and "rounding" not in saved:
                    self.check_foreign_state(state_name(key), state, param)
            if MISPLACED not in saved:
                self.check_that_all_arrived(own, loaded, members)
            check_contents(saved.get("rounding"), saved)
        return groups

    def check_foreign_state(self, name: str, saved: dict[str, Any], param: Tensor) -> None:
        """Refuses state from another library's checkpoint if it lacks a key that the rule needs."""
        check_keys(name, saved, required_keys(self.rule, param))

    def check_that_all_arrived(self, own: ParamGroup, loaded: ParamGroup, members: Sequence[Loading]) -> None:
        """Refuses state with just the optimizer's own keys and dtypes, if the loaded options call for more."""
        stepped = [one for one in members if one.saved]
        if any(_form(one.saved) != _form(one.own) for one in stepped):
            return
        for one in stepped:
            before = dtypes_by_key(self.rule.state, one.param, own)
            for key, dtype in dtypes_by_key(self.rule.state, one.param, loaded).items():
                saved = _form(one.saved).get(key)
                if key not in before and saved is None:
                    raise ArgumentError(f"the checkpoint's options call for {key}, which the load left out. {ADVICE}")
                if dtype == torch.float32 and saved == before.get(key) == torch.bfloat16:
                    raise ArgumentError(f"the checkpoint has {key} in float32, which the load rounded. {ADVICE}")
