"""`patch`, and the diffusers forwards that it replaces."""
