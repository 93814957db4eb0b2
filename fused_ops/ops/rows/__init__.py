"""Operators on rows of [*B, S, H]: the norms, modulation and the gated residual."""
