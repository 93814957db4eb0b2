"""The fused operators that an owner of an NPU has without us: torch_npu's, and MindIE-SD's AdaLayerNorm.

The families put these in a model's expression, which makes the peers `torch_npu` and `mindiesd`. torch_npu's operators
want a weight even where a model has none, and want all their tensors in one dtype.
"""

import importlib.util
from collections.abc import Sequence

import torch
from fused_ops_autotune.cases.rows import vector_for
from torch import Tensor

PEER = "torch_npu"
_GELU_IS_APPROXIMATE = {"gelu": 0, "gelu_tanh": 1}


def can_run(device: torch.device) -> bool:
    """Returns whether the device is an NPU. torch has that device only once torch_npu has registered its operators."""
    return device.type == "npu"


def has_mindiesd(device: torch.device) -> bool:
    return can_run(device) and importlib.util.find_spec("mindiesd") is not None


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    out, _ = torch.ops.npu.npu_rms_norm(x, vector_for(x, weight, 1), eps)
    return out


def add_rms_norm(residual: Tensor, update: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the normalised sum, and the sum. torch_npu has no derivative for it."""
    out, _, total = torch.ops.npu.npu_add_rms_norm(residual, update, vector_for(residual, weight, 1), eps)
    return out, total


def add_layer_norm(
    residual: Tensor, update: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns the normalised sum, and the sum."""
    affine = vector_for(residual, weight, 1), vector_for(residual, bias, 0)
    out, _, _, total = torch.ops.npu.npu_add_layer_norm(residual, update, *affine, eps, additional_output=True)
    return out, total


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The tables have four dimensions, and x's width."""
    return torch.ops.npu.npu_rotary_mul(x, cos.to(x.dtype), sin.to(x.dtype), "interleave" if interleaved else "half")


def gated_activation(x: Tensor, up: Tensor | None = None, activation: str = "silu") -> Tensor:
    """These operators take one packed tensor, so two must be joined first."""
    packed = x if up is None else torch.cat([x, up.to(x.dtype)], -1)
    if activation == "silu":
        return torch.ops.npu.npu_swiglu(packed, -1)
    out, _ = torch.ops.npu.npu_geglu(packed, -1, _GELU_IS_APPROXIMATE[activation], activate_left=True)
    return out


def gelu_tanh(x: Tensor) -> Tensor:
    return torch.ops.npu.npu_gelu(x, approximate="tanh")


def dequantize(weight: Tensor, scale: Tensor, *, dtype: torch.dtype, block: Sequence[int] | None) -> Tensor:
    """Decodes int8 to 16 bits, with one scale or with one for each column. The scale's shape says which."""
    return torch.ops.npu.npu_anti_quant(weight, scale.flatten().float(), dst_dtype=dtype)


def adamw_step_(
    entries: Sequence[Sequence[Tensor]], taken: int, lr: float, betas: Sequence[float], decay: float, eps: float
) -> None:
    """Each entry has a parameter, its gradient and its two moments. `taken` is the number of steps before this one."""
    scalars = *(beta**taken for beta in betas), lr, decay, *betas, eps
    for param, grad, m, v in entries:
        torch.ops.npu.npu_apply_adam_w.out(*scalars, grad, None, False, False, out=[param, m, v])


class MindieAdaLayerNorm:
    """Calls MindIE-SD's `layernorm_scale_shift`, which has no backward and picks its kernel by the chip.

    That function takes the weight and the bias in a module. The first call makes it, and later calls reuse it.
    """

    def __init__(self, eps: float) -> None:
        self._eps = eps
        self._norm: torch.nn.LayerNorm | None = None

    def __call__(self, x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        import mindiesd

        if self._norm is None:
            is_affine = weight is not None or bias is not None
            self._norm = torch.nn.LayerNorm(x.shape[-1], self._eps, elementwise_affine=is_affine)
            if is_affine:
                self._norm.weight = torch.nn.Parameter(vector_for(x, weight, 1), requires_grad=False)
                self._norm.bias = torch.nn.Parameter(vector_for(x, bias, 0), requires_grad=False)
        return mindiesd.layernorm_scale_shift(self._norm, x, scale.to(x.dtype), shift.to(x.dtype), fused=True)
