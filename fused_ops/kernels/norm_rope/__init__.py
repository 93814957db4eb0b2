"""Kernels of `norm_rope`."""
