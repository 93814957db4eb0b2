"""Names the backends to torch.compile where the package's entry points do not."""

from fused_ops import torch_internals


def register_backends() -> None:
    """Lets `torch.compile` find `"fused_ops"` and `"fused_ops_eager"` in a vendored or uninstalled copy.

    An installed copy does not need this call, and takes no harm from it.
    """
    from fused_ops.rewrite import backends  # importing it takes a second, for Dynamo

    torch_internals.register_backend("fused_ops", backends.with_inductor)
    torch_internals.register_backend("fused_ops_eager", backends.eager)
