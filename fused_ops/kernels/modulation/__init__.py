"""Kernels of the adaptive norms, modulation and gated residuals."""
