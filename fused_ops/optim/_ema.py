"""Using the moving average that the Adam kernel keeps in `state[p]["ema"]`."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fused_ops.ops import shards
from fused_ops.optim._ema_start import Placeholders
from fused_ops.runtime import memory


@torch.no_grad()
def _overwrite(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Set the parameters, and drop the copies of them that FSDP and autocast would go on using."""
    if any(shards.is_distributed(param) for param, _ in pairs):
        shards.reshard_modules()
    for param, _ in pairs:
        memory.check_copyable("a parameter", param, written=True)
    for param, value in pairs:
        param.copy_(value)
    torch.clear_autocast_cache()


class EmaAccess:
    state: Any
    param_groups: list[dict[str, Any]]
    _placeholders: Placeholders
    _swapped = False

    def _averages(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        self._placeholders.follow_weights(self.state)
        for group in self.param_groups:
            for param in group["params"]:
                yield param, self.state.get(param, {}).get("ema")

    def _warn_if_swapped(self) -> None:
        if self._swapped:
            warnings.warn(
                "fused_ops: the optimizer is being saved inside swap_ema(), while the model holds the averages. "
                "A checkpoint of the model made now would resume training from them; save outside the block.",
                stacklevel=3,
            )

    def ema_parameters(self) -> Iterator[Tensor]:
        """Returns the float32 averages, in parameter order. Where there is no average yet, it gives the parameter."""
        return (param if ema is None else ema for param, ema in self._averages())

    def ema_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """Returns the model's state dict, with the averages in place of the parameters.

        Args:
            model: The module whose parameters this optimizer steps.

        Returns:
            A dict that `model.load_state_dict` accepts. Like any state dict, it holds no copies.
        """
        averages = {id(param): ema for param, ema in self._averages() if ema is not None}
        state_dict = model.state_dict(keep_vars=True)
        for name, value in state_dict.items():
            if isinstance(value, Tensor):
                state_dict[name] = averages.get(id(value), value).detach()
        return state_dict

    @contextlib.contextmanager
    def swap_ema(self) -> Iterator[None]:
        """Puts the averages in the model inside a `with` block, and restores its weights exactly afterwards.

        It holds a copy of the weights meanwhile.

        Raises:
            RuntimeError: If it is already in force, or `step()` is called inside the block.
        """
        if self._swapped:
            raise RuntimeError("swap_ema() is already in force")
        averages = [(param, ema) for param, ema in self._averages() if ema is not None]
        for param, ema in averages:
            memory.check_copyable("a parameter", param, written=True)
            memory.check_copyable("an average", ema)
        weights = [(param, param.detach().clone()) for param, _ in averages]
        self._swapped = True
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
                self._swapped = False
