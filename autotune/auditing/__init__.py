"""The command `fused-ops audit`."""
