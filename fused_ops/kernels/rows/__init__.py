"""Kernels of the norms, modulation and gated residuals."""
