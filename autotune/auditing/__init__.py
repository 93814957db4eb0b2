"""`fused-ops audit`."""
