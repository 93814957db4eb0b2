"""Tuned tables that ship with the library, one JSON file for each kind of chip."""
