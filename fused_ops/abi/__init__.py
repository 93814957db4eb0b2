"""What the list kernels and the host code that feeds them must agree on. It imports no Triton."""
