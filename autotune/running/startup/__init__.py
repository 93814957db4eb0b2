"""The folder that `fused-ops run` puts on PYTHONPATH. It must hold no other module."""
