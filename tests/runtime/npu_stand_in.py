"""Real `npu` tensors on host memory, behind stand-ins for torch_npu 2.7.1 and Triton-Ascend 3.2.0's driver.

The stand-ins have those packages' signatures. Kernels run in the interpreter. Importing this takes over the process's
PrivateUse1 device, so test_npu.py runs it as a script.
"""

import contextlib
import importlib.machinery
import sys
import types
import warnings

import pytest
import torch
import triton
from triton.runtime.jit import JITFunction

import fused_ops
from fused_ops.backends import interpreting

state = types.SimpleNamespace(device=0, stream="default", capturing=False, private=set(), launches=[], pinned=0)
_allocations = []


@contextlib.contextmanager
def _device(device):
    previous, state.device = state.device, device if isinstance(device, int) else device.index
    yield
    state.device = previous


npu = types.ModuleType("torch_npu.npu")
vars(npu).update(
    device=_device,
    current_device=lambda: state.device,
    current_stream=lambda device=None: state.stream,
    is_current_stream_capturing=lambda: state.capturing,
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 2,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    _is_in_bad_fork=lambda: False,
    manual_seed_all=lambda seed: None,
)
torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", npu)
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)


def _view_on(device, tensor):
    storage = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    view = (
        torch.empty(0, dtype=tensor.dtype)
        if device.type == "cpu"
        else torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    )
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, view, storage, *geometry)


def host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return _view_on(torch.device("cpu"), value) if torch.is_tensor(value) and not value.is_cpu else value


def _on_host(op, *args, **kwargs):
    if op.is_view:
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    result = op(*torch.utils._pytree.tree_map(host, args), **torch.utils._pytree.tree_map(host, kwargs))
    if op._schema.is_mutable:
        return kwargs.get("out", args[0])
    _allocations.append(result)
    return _view_on(torch.device("npu", 0), result) if torch.is_tensor(result) else result


_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(_on_host, "PrivateUse1")
_fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_aten = torch.library.Library("aten", "IMPL")
_aten.impl("copy_", lambda self, src, non_blocking=False: (host(self).copy_(host(src)), self)[1], "PrivateUse1")


def _pin(tensor):
    assert not state.capturing, "memory was pinned during a capture"
    state.pinned += 1
    return tensor.clone()


def _format_cast(self, acl_format, customize_dtype=None):
    assert acl_format == 2
    return self.clone()


def _run(kernel, *pointers, grid, warmup, multibuffer, **arguments):
    assert set(arguments) <= set(kernel.arg_names), "a GPU's launch option was passed"
    assert not any(
        pointer is not None and (pointer.is_cpu or pointer.data_ptr() in state.private) for pointer in pointers
    )
    state.launches.append(types.SimpleNamespace(device=state.device, grid=grid, pointers=pointers))
    interpreting.run(kernel, grid, [host(pointer) for pointer in pointers], arguments)


def _add_module(name, **members):
    sys.modules[name] = module = types.ModuleType(name)
    vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(name, None))


def main():
    torch.Tensor.pin_memory, JITFunction.run = _pin, _run
    x, scale = torch.randn(2, 64, 32), torch.randn(2, 32)
    expected = torch.nn.functional.layer_norm(x.requires_grad_(), (32,)) * (1 + scale[:, None]) + scale[:, None]
    expected.square().sum().backward()
    on_npu, npu_scale = x.detach().to("npu").requires_grad_(), scale.to("npu")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.testing.assert_close(host(fused_ops.ada_layer_norm(on_npu, npu_scale, npu_scale)), expected)
    assert ["pip install triton-ascend" in str(warning.message) for warning in caught] == [True], caught
    assert "torch_npu" not in sys.modules

    _add_module("triton.backends.ascend")
    _add_module(
        "torch_npu", get_npu_format=lambda t: 29 if t.data_ptr() in state.private else 2, npu_format_cast=_format_cast
    )
    utils = types.SimpleNamespace(get_device_properties=lambda device: {"num_aicore": 2, "num_vectorcore": 4})
    target = triton.backends.compiler.GPUTarget("npu", "Ascend910B4", 0)
    triton.runtime.driver.set_active(types.SimpleNamespace(get_current_target=lambda: target, utils=utils))
    fused_ops.runtime.scope.forget_plans()

    # Directly and through the dispatcher, under autocast, with another device current and a private input format.
    state.private, state.device = {npu_scale.data_ptr()}, 1
    for call in (fused_ops.ada_layer_norm, lambda *a: torch.ops.fused_ops.ada_layer_norm(*a, None, None, 1e-5)[0]):
        with fused_ops.record_launches() as launches:
            with torch.autocast("npu", torch.bfloat16):
                out = call(on_npu, npu_scale, npu_scale)
            (gradient,) = torch.autograd.grad(out, on_npu, 2 * out.detach())
        torch.testing.assert_close(host(out), expected)
        torch.testing.assert_close(host(gradient), x.grad, rtol=1e-4, atol=1e-4)
        assert [(launch.backend, launch.grid) for launch in launches] == [("ascend", (4,))] * 2
    assert {launch.device for launch in state.launches} == {0}
    assert state.device == 1

    # A written tensor in a private format is staged, and written back.
    values, ones = [torch.zeros(9).to("npu")], [torch.ones(9).to("npu")]
    state.private = {values[0].data_ptr()}
    fused_ops.foreach_addcmul_(values, ones, ones, [2])
    table = host(state.launches[-1].pointers[0]).tolist()
    assert values[0].data_ptr() not in table
    assert host(values[0]).eq(2).all()

    # A table is uploaded once for each stream, and a capture gets one of its own without pinning memory.
    state.private, tables = set(), []
    for state.stream, state.capturing in [("default", False), ("default", False), ("side", False), ("side", True)]:
        fused_ops.foreach_addcmul_(values, ones, ones, [1])
        tables.append(state.launches[-1].pointers[0].data_ptr())
    assert tables[0] == tables[1]
    assert len(set(tables)) == 3
    assert host(values[0]).eq(6).all()

    # Step counts and a learning rate on the CPU, and an offloaded parameter in the same call.
    lists = [[torch.full((3,), value).to("npu"), torch.full((3,), value)] for value in (1.0, 1.0, 0.0, 0.0)]
    with pytest.raises(fused_ops.ArgumentError, match="being captured"):
        fused_ops.adamw_step_(*lists, [torch.tensor(1)] * 2, lr=0.5)
    state.capturing = False
    with fused_ops.record_launches() as launches:
        fused_ops.adamw_step_(*lists, [torch.tensor(1)] * 2, lr=torch.tensor(0.5), weight_decay=0.5)
    assert [launch.backend for launch in launches] == ["ascend", "cpu"]
    for param in lists[0]:
        torch.testing.assert_close(host(param), torch.full((3,), 0.25))
    print("all checks ran")


if __name__ == "__main__":
    main()
