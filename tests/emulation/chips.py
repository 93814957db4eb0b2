"""Makes fused_ops take the CPU for an accelerator."""

import contextlib
from unittest import mock

from fused_ops import backends
from fused_ops.runtime import scope


@contextlib.contextmanager
def cpu_taken_for(target):
    """CPU tensors get the target's backend, unless another is asked for. From its `run` on, nothing is replaced."""
    choose, backend = backends.choose, backends.of(target)
    with (
        mock.patch.object(backends, "choose", lambda device, requested: choose(device, requested or backend.name)),
        mock.patch.object(backend, "device_type", "cpu"),
        mock.patch.object(backend, "describe", return_value=target),
    ):
        scope.forget_plans()
        try:
            yield
        finally:
            scope.forget_plans()
