"""Modules over the adaptive norms."""

from fused_ops.nn._norms import AdaLayerNorm, AdaRMSNorm

__all__ = ["AdaLayerNorm", "AdaRMSNorm"]
