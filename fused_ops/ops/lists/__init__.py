"""Operators on lists of tensors, and the engine that they share."""
