"""Patches for diffusers models: one file for each family. Nothing here imports diffusers."""
