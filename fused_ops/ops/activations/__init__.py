"""The activations of an MLP, with a gate and without one. They share their kernels and plans."""
