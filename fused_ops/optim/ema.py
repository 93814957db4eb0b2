"""Using the moving average that a step keeps in `state[p]["ema"]`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fused_ops.errors import ArgumentError
from fused_ops.ops import shards
from fused_ops.optim import blank_state, surroundings
from fused_ops.optim.base import FusedOptimizer
from fused_ops.runtime import memory


@torch.no_grad()
def _overwrite(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Sets the parameters, and drops the copies of them that FSDP and autocast would go on using."""
    if any(shards.is_distributed(param) for param, _ in pairs):
        shards.reshard_modules()
    for param, _ in pairs:
        memory.check_copyable("a parameter", param, written=True)
    for param, value in pairs:
        param.copy_(value)
    torch.clear_autocast_cache()


class EmaAccess(FusedOptimizer):
    """Gives an optimizer that takes `ema_decay` the methods that use its averages."""

    def _averages(self) -> list[tuple[Tensor, Tensor | None]]:
        """Returns each parameter with its average, or with None if it has none yet."""
        params = [param for group in self.param_groups for param in group["params"]]
        averages = {param: self.state.get(param, {}).get("ema") for param in params}
        has_decay = any(group["ema_decay"] is not None for group in self.param_groups)
        if not has_decay and all(ema is None for ema in averages.values()):
            raise ArgumentError("the optimizer keeps no averages; expected one that was given ema_decay")
        for param in self._maybe_blank:
            if (ema := averages[param]) is not None:
                averages[param] = blank_state.filled_average(param, ema)
        return list(averages.items())

    @functools.cached_property
    def _is_under_zero(self) -> bool:
        """Says whether ZeRO made this optimizer. It is kept, since the search is too slow for every validation."""
        return surroundings.is_one_ranks_part(self)

    def ema_parameters(self) -> Iterator[Tensor]:
        """Returns the float32 averages, in parameter order. Where there is no average yet, it gives the parameter.

        Raises:
            ArgumentError: If no group has `ema_decay`.
        """
        return iter([param if ema is None else ema for param, ema in self._averages()])

    def ema_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """Returns the model's state dict, with the averages in place of the parameters.

        Args:
            model: The module whose parameters this optimizer steps.

        Returns:
            A dict that `model.load_state_dict` accepts. Like any state dict, it holds no copies.

        Raises:
            ArgumentError: If no group has `ema_decay`, if the model's state dict does not hold these very parameters,
                or if the model has a trainable parameter that this optimizer does not step.
        """
        averages = {id(param): ema for param, ema in self._averages()}
        shards.refuse_fsdp1(model.parameters(), "ema_state_dict()", "Its state dict holds gathered copies")
        state_dict = model.state_dict(keep_vars=True)
        found = averages.keys() & map(id, state_dict.values())
        copied = (averages.keys() & map(id, model.parameters())) - found
        lacks_every_average = all(averages[key] is None for key in found) and any(
            ema is not None for ema in averages.values()
        )
        if not found or copied or lacks_every_average:
            raise ArgumentError(
                "the model's state dict does not hold the parameters that this optimizer averages; expected the model "
                "that it steps, and not a copy"
            )
        for name, param in model.named_parameters():
            if param.requires_grad and id(param) not in averages:
                raise ArgumentError(
                    f"{name} requires a gradient but is not this optimizer's, as under ZeRO, so it has no average; "
                    "expected a model whose other parameters are frozen"
                )
        for name, value in state_dict.items():
            if isinstance(value, Tensor):
                ema = averages.get(id(value))
                state_dict[name] = (value if ema is None else ema).detach()
        return state_dict

    @contextlib.contextmanager
    def swap_ema(self) -> Iterator[None]:
        """Puts the averages in the model inside a `with` block, and restores its weights exactly afterwards.

        It holds a copy of the weights meanwhile.

        Raises:
            ArgumentError: If no group has `ema_decay`, or under FSDP1 or ZeRO.
            RuntimeError: If it is already in force, or `step()` or `state_dict()` is called inside the block.
        """
        if self._is_swapped:
            raise RuntimeError("swap_ema() is already in force")
        averages = [(param, ema) for param, ema in self._averages() if ema is not None]
        shards.refuse_fsdp1([param for param, _ in averages], "swap_ema()", "It keeps gathered copies of the weights")
        if self._is_under_zero:
            raise ArgumentError("swap_ema() cannot be used under ZeRO, where a rank has only some of the averages")
        for param, ema in averages:
            memory.check_copyable("a parameter", param, written=True)
            memory.check_copyable("an average", ema)
        weights = [(param, param.detach().clone()) for param, _ in averages]
        self._is_swapped = True
        try:
            _overwrite(averages)
            yield
        finally:
            try:
                _overwrite(weights)
            except KeyboardInterrupt:  # this is the only copy of the weights
                _overwrite(weights)
                raise
            finally:
                self._is_swapped = False
