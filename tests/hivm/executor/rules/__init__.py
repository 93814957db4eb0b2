"""A rule for each operation. Importing a module registers its rules."""

from hivm.executor.rules import affine, scalars, transfers, vectors, views

__all__ = ["affine", "scalars", "transfers", "vectors", "views"]
