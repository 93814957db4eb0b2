"""Ways to put other libraries' models on the fused kernels."""

from fused_ops.integrations.diffusers import old_pickles

old_pickles.register(__name__)
