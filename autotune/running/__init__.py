"""`fused-ops run`."""
