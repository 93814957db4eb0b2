"""Elementwise operators on lists."""
