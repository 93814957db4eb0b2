"""`dequantize`, which decodes float8 and int8 weights.

It has no backward, so it uses only the row engine's views, tiling and plans.
"""
