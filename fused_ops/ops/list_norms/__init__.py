"""The norms of a list's tensors, and gradient clipping."""
