"""The release's number, and its place in the key of torch's caches."""

import torch

__version__ = "0.4.0"


def put_version_in_cache_key() -> None:
    """Makes torch's caches of compiled graphs tell our releases apart. They know an op only by its name."""
    tag = f"[fused_ops {__version__}]"
    if tag not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += tag
