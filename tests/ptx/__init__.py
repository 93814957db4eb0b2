"""Runs the code that Triton compiles for an H100 on CPU tensors. `make test-ptx` runs the tests in this folder."""
