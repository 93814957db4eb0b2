"""Parameters are named as in torch's LayerNorm and RMSNorm, so their checkpoints load."""

import torch
from torch import Tensor

from fused_ops.checks import check_number, check_tensor
from fused_ops.errors import ArgumentError
from fused_ops.ops.rows.functions import ada_layer_norm, ada_rms_norm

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
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"

    def _check_width(self, x: Tensor) -> None:
        check_tensor("x", x)
        if x.shape[-1:] != (self.hidden_size,):
            raise ArgumentError(f"x has shape {list(x.shape)}; expected a last size of {self.hidden_size}")


class AdaLayerNorm(_AdaNorm):
    """`fused_ops.ada_layer_norm`, with a learned weight and bias if `elementwise_affine`."""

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
        self._check_width(x)
        return ada_layer_norm(x, scale, shift, self.weight, self.bias, self.eps)


class AdaRMSNorm(_AdaNorm):
    """`fused_ops.ada_rms_norm`, with a learned weight if `elementwise_affine`."""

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
        self._check_width(x)
        return ada_rms_norm(x, scale, shift, self.weight, self.eps)
