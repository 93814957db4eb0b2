"""Compiles the library's launches with the vendors' compilers and no device, and inspects the result."""
