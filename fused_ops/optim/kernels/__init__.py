"""The optimizers' device code. Importing a module here needs Triton, so only a launch does it, on first use."""
