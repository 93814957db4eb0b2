"""Runs the code that Triton compiles for an H100 on CPU tensors. `make ci/ptx` runs the tests in this folder."""
