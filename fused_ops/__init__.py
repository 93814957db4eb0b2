"""Fused Triton kernels for diffusion transformers. Only the names exported here, and theirs, are public."""

from fused_ops import aclnn, nn, optim
from fused_ops.errors import ArgumentError
from fused_ops.ops.activations.gated_activation import gated_activation
from fused_ops.ops.activations.gelu_tanh import gelu_tanh
from fused_ops.ops.dequantize.functions import dequantize
from fused_ops.ops.foreach.functions import (
    foreach_add,
    foreach_add_,
    foreach_addcdiv,
    foreach_addcdiv_,
    foreach_addcmul,
    foreach_addcmul_,
    foreach_copy_,
    foreach_lerp,
    foreach_lerp_,
    foreach_mul,
    foreach_mul_,
)
from fused_ops.ops.linear.functions import Adapter, linear
from fused_ops.ops.list_norms.functions import clip_grad_norm_, foreach_norm
from fused_ops.ops.modulation.functions import (
    ada_layer_norm,
    ada_rms_norm,
    gated_residual,
    gated_residual_ada_layer_norm,
    gated_residual_ada_rms_norm,
    modulate,
)
from fused_ops.ops.norm_rope.functions import norm_rope
from fused_ops.optim.adam.functions import adamw_step_
from fused_ops.patching.functions import patch, unpatch
from fused_ops.rewrite.registration import register_backends
from fused_ops.rewrite.report import record_fusions
from fused_ops.runtime.scope import record_launches, use_backend, use_config
from fused_ops.runtime.version import __version__ as __version__

__all__ = [
    "Adapter",
    "ArgumentError",
    "aclnn",
    "ada_layer_norm",
    "ada_rms_norm",
    "adamw_step_",
    "clip_grad_norm_",
    "dequantize",
    "foreach_add",
    "foreach_add_",
    "foreach_addcdiv",
    "foreach_addcdiv_",
    "foreach_addcmul",
    "foreach_addcmul_",
    "foreach_copy_",
    "foreach_lerp",
    "foreach_lerp_",
    "foreach_mul",
    "foreach_mul_",
    "foreach_norm",
    "gated_activation",
    "gated_residual",
    "gated_residual_ada_layer_norm",
    "gated_residual_ada_rms_norm",
    "gelu_tanh",
    "linear",
    "modulate",
    "nn",
    "norm_rope",
    "optim",
    "patch",
    "record_fusions",
    "record_launches",
    "register_backends",
    "unpatch",
    "use_backend",
    "use_config",
]
