"""What the kernels of the row operators share."""
