"""Adafactor: the optimizer, its formula, and the pieces and launches of its step."""
