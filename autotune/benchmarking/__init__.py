"""`fused-ops bench`."""
