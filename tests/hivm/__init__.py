"""Runs the code that Ascend's compiler makes on CPU tensors. `make ci/hivm` runs the tests in this folder."""
