"""Runs every public operator and optimizer on a stand-in for a device with no kernels: other_device.py KIND.

Its tensors live in host memory, but `data_ptr()` is not their address. For "handles" it is that of a small object, as
on Apple's GPUs, which also have no float64. For "high" it is above 2^63, as on Intel's.
"""

import contextlib
import copy
import sys
import types
import warnings

import pytest
import torch
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.checking import all_cases
from torch.utils._pytree import tree_leaves, tree_map

import fused_ops

NAME = "other"
AS_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)


class StandIn:
    def __init__(self, kind):
        self._kind, self._host_storages = kind, {}
        self._next = {"handles": 0x12A604000, "high": 0xFFFFD556B6400000}[kind]
        module = types.ModuleType(NAME)
        vars(module).update(
            device=lambda _: contextlib.nullcontext(),
            current_device=lambda: 0,
            device_count=lambda: 1,
            is_available=lambda: True,
            is_initialized=lambda: True,
            manual_seed_all=lambda _: None,
            _is_in_bad_fork=lambda: False,
        )
        torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, module)
        self.device = torch.device(NAME, 0)
        self._libraries = every_op, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        every_op.fallback(self._run_on_the_host, "PrivateUse1")
        aten.impl("copy_", self._copy, "PrivateUse1")

    def _point(self, tensor, host):
        """Makes the tensor stand for that one."""
        if self._kind == "handles" and host.dtype == torch.float64:
            raise TypeError("this device has no float64")
        storage = host.untyped_storage()
        pointer, self._next = self._next, self._next + (16 if self._kind == "handles" else storage.nbytes() + 512)
        self._host_storages[pointer] = storage
        signed = pointer - 2**64 if pointer >= 2**63 else pointer
        own = torch._C._construct_storage_from_data_pointer(signed, self.device, storage.nbytes())
        place = host.storage_offset(), host.shape, host.stride()
        return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(AS_CPU, tensor, own, *place)

    def _on_device(self, value):
        if not torch.is_tensor(value):
            return value
        return self._point(torch._C._acc.create_empty_tensor((0,), value.dtype), value)

    def _on_host(self, value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not torch.is_tensor(value) or value.is_cpu:
            return value
        storage = self._host_storages.get(value.untyped_storage().data_ptr(), torch.UntypedStorage(0))
        return torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())

    def _copy(self, target, source, non_blocking=False):
        self._on_host(target).copy_(self._on_host(source))
        return target

    def _run_on_the_host(self, op, *args, **kwargs):
        if op.is_view:
            return op.redispatch(AS_CPU, *args, **kwargs)
        host_args, host_kwargs = tree_map(self._on_host, (args, kwargs))
        # A number that torch had wrapped in a tensor arrives as a number, which is for another overload.
        pairs = zip(op._schema.arguments, args, strict=False)
        has_a_number = any(str(formal.type) == "Tensor" and not torch.is_tensor(given) for formal, given in pairs)
        result = (op.overloadpacket if has_a_number else op)(*host_args, **host_kwargs)
        if not op._schema.is_mutable:
            return tree_map(self._on_device, result)
        for own, host in zip(tree_leaves((args, kwargs)), tree_leaves((host_args, host_kwargs)), strict=True):
            if torch.is_tensor(own) and own.shape != host.shape:  # an `out` that was resized
                self._point(own, host)
        return kwargs.get("out", args[0]) if op._schema.returns else None


def check_every_operator(device):
    """These are the cases of `fused-ops check`, whose oracle must stay off a device that has no float64."""
    for case in all_cases():
        assert all(verdict.passed for verdict in build(case, device).verdicts()), case


def check_every_optimizer(device):
    start = [torch.randn(shape) for shape in [(64, 80), (80,), (3, 4, 2, 2)]]
    for name in ["Adam", "AdamW", "AdamW8bit", "Adafactor", "Lion", "AccumulatingAdam"]:
        options = {} if name == "AccumulatingAdam" else {"max_grad_norm": 1.0, "max_tensor_norm": 0.5, "ema_decay": 0.9}
        results = []
        for where in ("cpu", device):
            params = [param.to(where, copy=True) for param in start]
            optimizer = getattr(fused_ops.optim, name)(params, **options)
            for _ in range(2):
                for param in params:
                    param.grad = param.cos()
                optimizer.step()
                optimizer.load_state_dict(copy.copy(optimizer.state_dict()))
            results.append([param.cpu() for param in params])
        torch.testing.assert_close(*results)


def check_overlaps_are_still_seen(device):
    whole = torch.ones(8).to(device)
    fused_ops.foreach_mul_([whole[:4], whole[4:]], 2.0)
    with pytest.raises(fused_ops.ArgumentError, match="share memory"):
        fused_ops.foreach_mul_([whole[:5], whole[4:]], 2.0)
    assert whole.cpu().tolist() == [2.0] * 8


def check_aclnn(device):
    var, m, v, grad = (torch.full((4,), value).to(device) for value in (1.0, 0.0, 0.0, 1.0))
    fused_ops.aclnn.apply_adam_w_v2(var, m, v, None, grad, torch.tensor([1]), 0.5, 0.9, 0.999, 0.0, 0.0, False, False)
    torch.testing.assert_close(var.cpu(), torch.full((4,), 0.5))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", message=".*slower torch backend")
    stand_in = StandIn(sys.argv[1])
    for check in (check_every_operator, check_every_optimizer, check_overlaps_are_still_seen, check_aclnn):
        check(stand_in.device)
        print(check.__name__)
