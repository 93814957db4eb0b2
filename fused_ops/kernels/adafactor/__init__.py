"""Adafactor's kernels. `abi.adafactor` describes their work."""
