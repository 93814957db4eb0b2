"""Plain PyTorch, for any device. It launches nothing: each operator computes its `formula` instead."""

from fused_ops.backends.base import Backend


class Torch(Backend):
    name = "torch"
    has_kernels = False


TORCH = Torch()
