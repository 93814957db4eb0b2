"""Kernels of the optimizers' steps."""
