"""What the optimizers share: the closure, checked groups, and loading that does not cast the state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_ops.errors import ArgumentError
from fused_ops.ops.checks import FLOATS, check_dtype, check_shape, check_tensor

ParamGroup = dict[str, Any]


def check_parameter(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor)
    check_dtype(name, tensor.dtype, FLOATS)


def split_betas(group: ParamGroup) -> tuple[Any, Any]:
    if not isinstance(group["betas"], (tuple, list)) or len(group["betas"]) != 2:
        raise ArgumentError(f"betas is {group['betas']!r}; expected two numbers")
    return group["betas"][0], group["betas"][1]


def state_like(name: str, value: Tensor, model: Tensor, dtype: torch.dtype) -> Tensor:
    """`value` with the device and memory order of `model`, so that no step has to copy it."""
    check_shape(name, value.shape, model.shape)
    if (value.device, value.dtype, value.stride()) == (model.device, dtype, model.stride()):
        return value
    return torch.empty_like(model, dtype=dtype).copy_(value)


class FusedOptimizer(torch.optim.Optimizer):
    def _check_group(self, group: ParamGroup) -> None:
        raise NotImplementedError

    def _loaded_state(self, param: Tensor, group: ParamGroup, saved: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def _update(self) -> None:
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._update()
        return loss

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        try:
            self._check_group(param_group)
            for index, param in enumerate(param_group["params"]):
                # A quantised model has frozen integer parameters, which no step will touch.
                if param.is_floating_point() or param.is_complex():
                    check_parameter(f"params[{index}]", param)
            if len(set(param_group["params"])) != len(param_group["params"]):
                raise ArgumentError("a parameter appears twice in one group; expected each once")
        except ArgumentError:
            self.param_groups.pop()
            raise

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but state keeps its own dtypes, and options that the checkpoint lacks keep their values."""
        state: dict[Any, Any] = {}

        def take_state(_: Any, loaded: dict[str, Any]) -> dict[str, Any]:
            if not {"state", "param_groups"} <= loaded.keys():
                raise ArgumentError(f"the checkpoint has the keys {list(loaded)}; expected state and param_groups")
            saved_groups = loaded["param_groups"]
            sizes, own_sizes = ([len(group["params"]) for group in g] for g in (saved_groups, self.param_groups))
            if sizes != own_sizes:
                raise ArgumentError(f"the checkpoint's parameter groups have sizes {sizes}; expected {own_sizes}")
            groups, remaining = [], dict(loaded["state"])
            for own, saved in zip(self.param_groups, saved_groups, strict=True):
                group = own | saved
                for name, value in saved.items():
                    if isinstance(value, Tensor) and isinstance(own.get(name), Tensor):
                        group[name] = value.to(own[name].device)
                self._check_group(group | {"params": own["params"]})
                groups.append(group)
                for param, key in zip(own["params"], saved["params"], strict=True):
                    if key in remaining:
                        state[param] = self._loaded_state(param, group, remaining.pop(key))
            return loaded | {"state": remaining, "param_groups": groups}

        # As hooks, so that the user's own pre-hooks come before, and post-hooks after.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(state), prepend=True),
            torch.no_grad(),
        ):
            super().load_state_dict(state_dict)
