"""`dequantize`, which decodes float8 and int8 weights."""
