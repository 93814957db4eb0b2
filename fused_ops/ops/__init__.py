"""The operators: checks, planning, registration and autograd."""
