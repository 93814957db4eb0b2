"""What the optimizers share: the closure, loss scaling, checked groups, and loading that does not cast the state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_ops.checks import FLOATS, check_dtype, check_tensor
from fused_ops.errors import ArgumentError
from fused_ops.optim import _checkpoints, _loss_scaling, _options
from fused_ops.optim._loss_scaling import LossScaling
from fused_ops.optim._options import ParamGroup
from fused_ops.runtime import memory


def check_parameter(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor)
    check_dtype(name, tensor.dtype, FLOATS)


def _is_frozen(param: Tensor) -> bool:
    """A plain tensor that requires no gradient may still be given one by hand, if its dtype allows."""
    could_be_stepped = (param.is_floating_point() or param.is_complex()) and param.element_size() > 1
    return not param.requires_grad and (isinstance(param, torch.nn.Parameter) or not could_be_stepped)


class FusedOptimizer(torch.optim.Optimizer):
    # It suits the trainer in use, so it is no group option and is not in a state dict.
    _fused_unscale = False

    def __init__(self, params: ParamsT, defaults: ParamGroup, fused_unscale: bool) -> None:
        if fused_unscale not in (True, False):
            raise ArgumentError(f"fused_unscale is {fused_unscale!r}; expected True or False")
        self._fused_unscale = bool(fused_unscale)
        super().__init__(params, _options.plain(defaults))

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Scalers and trainers read this."""
        return self._fused_unscale

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_step_supports_amp_scaling": self._fused_unscale}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._fused_unscale = state.pop("_step_supports_amp_scaling", self._fused_unscale)
        super().__setstate__(state)

    def _check_group(self, group: ParamGroup) -> None:
        raise NotImplementedError

    def _loaded_options(self, own: ParamGroup, saved: ParamGroup) -> ParamGroup:
        return own | saved

    def _loaded_groups(self, groups: list[ParamGroup], checkpoint: dict[str, Any]) -> list[ParamGroup]:
        return groups

    def _loaded_state(self, name: str, saved: dict[str, Any], param: Tensor, group: ParamGroup) -> dict[str, Any]:
        raise NotImplementedError

    def _take_loaded_state(self, state: dict[Tensor, dict[str, Any]]) -> None:
        self.state.update(state)

    def _undo_refused_load(self) -> None:
        """Undoes what a distributed load has written into the state before it was refused."""

    def _update(self, scaling: LossScaling) -> None:
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None, **from_scaler: Any) -> Any:
        """Updates every parameter that has a gradient.

        Args:
            closure: Computes the loss and its gradients afresh.
            **from_scaler: For torch_npu's GradScaler, which passes itself as `grad_scaler`.

        Returns:
            What the closure returned, or None.

        Raises:
            ArgumentError: If an option is out of range, or a gradient or the state does not suit its parameter.
            RuntimeError: If it is called inside `swap_ema()` or `step_in_backward()`.
        """
        # Not a named parameter: torch's scaler would see it, and switch to that slower protocol too.
        scaler = from_scaler.pop("grad_scaler", None)
        if from_scaler:
            raise TypeError(f"step() got an unexpected keyword argument {next(iter(from_scaler))!r}")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            if scaler is None:
                self._update(_loss_scaling.from_attributes(self))
            else:
                self._update(_loss_scaling.from_scaler(self, scaler))
        return loss

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Adds a group of parameters, as torch does.

        Args:
            param_group: Its `params`, and the options in which it differs from the optimizer's defaults.

        Raises:
            ArgumentError: If an option or a parameter is faulty. The group is then not added.
        """
        super().add_param_group(param_group)
        try:
            param_group.update(_options.plain(param_group))
            if param_group.get("fused_unscale", self._fused_unscale) != self._fused_unscale:
                raise ArgumentError("fused_unscale is set in a group; expected it as an argument of the optimizer")
            if "process_group" in param_group:
                raise ArgumentError("process_group is set in a group; expected it as an argument of the optimizer")
            self._check_group(param_group)
            for index, param in enumerate(param_group["params"]):
                if not _is_frozen(param):  # a quantised model has such weights, in any dtype
                    check_parameter(f"params[{index}]", param)
            if len(set(param_group["params"])) != len(param_group["params"]):
                raise ArgumentError("a parameter appears twice in one group; expected each once")
        except ArgumentError:
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """Returns the state as torch does.

        It loads under `weights_only=True`, even if a scheduler wrote numpy's numbers.
        """
        for group in self.param_groups:
            group.update(_options.plain(group))
            for param in group["params"]:
                for key, value in self.state.get(param, {}).items():
                    if isinstance(value, Tensor) and value.layout == torch.strided:
                        memory.check_copyable(f"a parameter's {key}", value)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads as torch does, but state keeps its own dtypes, and options that the checkpoint lacks keep their values.

        Args:
            state_dict: From `state_dict()` of one of our optimizers, or of its counterpart in torch, transformers or
                bitsandbytes.

        Raises:
            ArgumentError: If the checkpoint is foreign, incomplete or damaged. The optimizer is then left as it was.
        """
        _checkpoints.check_keys("the checkpoint", state_dict, ())
        state: dict[Any, Any] = {}

        def take_state(_: object, loaded: dict[str, Any]) -> dict[str, Any]:
            _checkpoints.check_layout(loaded, self.param_groups)
            groups, remaining = [], dict(loaded["state"])
            for own, saved in zip(self.param_groups, loaded["param_groups"], strict=True):
                _checkpoints.check_rule(self, own, saved)
                group = self._loaded_options(own, _options.plain(saved))
                group.pop(_checkpoints.MISPLACED, None)
                for name, value in saved.items():
                    if isinstance(value, Tensor) and isinstance(own.get(name), Tensor):
                        group[name] = value.to(own[name].device)
                self._check_group(group | {"params": own["params"]})
                groups.append(group)
                for param, key in zip(own["params"], saved["params"], strict=True):
                    if saved_state := remaining.pop(key, None):
                        name = _checkpoints.state_name(key)
                        state[param] = self._loaded_state(name, dict(saved_state), param, group)
            return loaded | {"state": remaining, "param_groups": self._loaded_groups(groups, loaded)}

        # As hooks, so that the user's own pre-hooks come before, and post-hooks after.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self._take_loaded_state(state), prepend=True),
            torch.no_grad(),
        ):
            try:
                super().load_state_dict(state_dict)
            except ArgumentError:
                self._undo_refused_load()
                raise
