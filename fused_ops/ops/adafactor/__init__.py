"""Adafactor as an update rule."""
