"""`fused-ops check`."""
