"""Device code. Importing a module here needs Triton, so only `runtime.launch` does it, on first use."""
