"""Kernels that walk lists of tensors."""
