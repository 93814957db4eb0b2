"""The command `fused-ops bench`."""
