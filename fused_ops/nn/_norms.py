"""Parameters are named as in torch's LayerNorm and RMSNorm, so their checkpoints load."""

import torch
from torch import Tensor

from fused_ops.checks import check_number, check_tensor
from fused_ops.errors import ArgumentError
from fused_ops.ops.modulation.functions import ada_layer_norm, ada_rms_norm

_Device = torch.device | str | None


class _AdaNorm(torch.nn.Module):
    weight: torch.nn.Parameter | None
    bias: torch.nn.Parameter | None

    def __init__(
        self, hidden_size: int, eps: float, affine: bool, bias: bool, device: _Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        if not isinstance(hidden_size, int) or hidden_size < 1:
            raise ArgumentError(f"hidden_size is {hidden_size!r}; expected a positive integer")
        check_number("eps", eps)
        self.hidden_size, self.eps, self.elementwise_affine = hidden_size, eps, affine
        for name, wanted in (("weight", affine), ("bias", affine and bias)):
            parameter = torch.nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype)) if wanted else None
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sets the weight to one and the bias to zero."""
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        """Returns the arguments, for `print(module)`."""
        return f"{self.hidden_size}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"

    def _check_width(self, x: Tensor) -> None:
        check_tensor("x", x)
        if x.shape[-1:] != (self.hidden_size,):
            raise ArgumentError(f"x has shape {list(x.shape)}; expected a last size of {self.hidden_size}")


class AdaLayerNorm(_AdaNorm):
    """This module computes `fused_ops.ada_layer_norm`. It loads the checkpoints of `torch.nn.LayerNorm`.

    Args:
        hidden_size: H, the last size of the input.
        eps: Added to the biased variance.
        elementwise_affine: Learn a `weight` and a `bias`, each `[H]`.
        bias: If false, learn only the weight.
        device: The parameters' device.
        dtype: The parameters' dtype.

    Raises:
        ArgumentError: If `hidden_size` is not a positive integer, or `eps` is negative or not finite.
    """

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        elementwise_affine: bool = False,
        bias: bool = True,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, elementwise_affine, bias, device, dtype)

    def forward(self, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        """Normalises and modulates `x` of `[*B, S, H]`. Shapes, result and errors are those of `ada_layer_norm`."""
        self._check_width(x)
        return ada_layer_norm(x, scale, shift, self.weight, self.bias, self.eps)


class AdaRMSNorm(_AdaNorm):
    """This module computes `fused_ops.ada_rms_norm`. It loads the checkpoints of `torch.nn.RMSNorm`.

    Args:
        hidden_size: H, the last size of the input.
        eps: Added to the mean square.
        elementwise_affine: Learn a `weight` of `[H]`.
        device: The parameters' device.
        dtype: The parameters' dtype.

    Raises:
        ArgumentError: If `hidden_size` is not a positive integer, or `eps` is negative or not finite.
    """

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        elementwise_affine: bool = False,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, elementwise_affine, False, device, dtype)

    def forward(self, x: Tensor, scale: Tensor | None, shift: Tensor | None = None) -> Tensor:
        """Normalises and modulates `x` of `[*B, S, H]`. Shapes, result and errors are those of `ada_rms_norm`."""
        self._check_width(x)
        return ada_rms_norm(x, scale, shift, self.weight, self.eps)
