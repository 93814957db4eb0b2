"""The command `fused-ops check`."""
