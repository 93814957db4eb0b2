"""Real `npu` tensors on host memory, behind stand-ins for torch_npu 2.7.1 and Triton-Ascend 3.2.0's driver.

The stand-ins have those packages' signatures. Kernels run in the interpreter. Importing this takes over the process's
PrivateUse1 device, so test_npu.py runs it as a script.
"""

import contextlib
import importlib.machinery
import os
import shutil
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch
import triton
from triton.runtime.jit import JITFunction

import fused_ops
from fused_ops.backends import interpreting
from fused_ops.runtime import lookup, tuned_tables

state = types.SimpleNamespace(device=0, stream=0, capturing=False, formats={}, queries=0, launches=[], pinned=0)
state.refuses = lambda arguments: False  # to compile a kernel
state.reads = 0  # of the device's memory by the host, each of which would wait for it
FRACTAL_NZ = 29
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
    # Like torch_npu's, it must not be hashed.
    current_stream=lambda device=None: types.SimpleNamespace(stream_id=state.stream),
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
    state.reads += op is torch.ops.aten._local_scalar_dense.default or kwargs.get("device") == torch.device("cpu")
    if op._schema.is_mutable:
        return kwargs.get("out", args[0])
    _allocations.append(result)
    return _view_on(torch.device("npu", 0), result) if torch.is_tensor(result) else result


_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(_on_host, "PrivateUse1")
_fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_aten = torch.library.Library("aten", "IMPL")


def _copy(self, src, non_blocking=False):
    state.reads += self.is_cpu
    host(self).copy_(host(src))
    return self


_aten.impl("copy_", _copy, "PrivateUse1")


def _pin(tensor):
    assert not state.capturing, "memory was pinned during a capture"
    state.pinned += 1
    return tensor.clone()


def in_format(tensor, npu_format):
    """Returns a copy on the NPU. As in torch_npu, the format belongs to the storage."""
    copy = tensor.to("npu")
    state.formats[copy.data_ptr()] = npu_format
    return copy


def _get_format(tensor):
    assert not tensor.is_cpu
    state.queries += 1
    return state.formats.get(tensor.data_ptr(), 2)


def _run(kernel, *pointers, grid, warmup, multibuffer, **arguments):
    assert set(arguments) <= set(kernel.arg_names), "a GPU's launch option was passed"
    assert not any(p is not None and (p.is_cpu or state.formats.get(p.data_ptr()) == FRACTAL_NZ) for p in pointers)
    if state.refuses(arguments):
        raise triton.errors.TritonError("ub overflow")
    state.launches.append(types.SimpleNamespace(device=state.device, grid=grid, pointers=pointers))
    interpreting.run(kernel, grid, [host(pointer) for pointer in pointers], arguments)


def _add_module(name, **members):
    sys.modules[name] = module = types.ModuleType(name)
    vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(name, None))


def check_formats():
    """Plain formats are used where they lie, and only a new storage is asked for its format."""
    params = [in_format(torch.ones(3), npu_format) for npu_format in (0, 1, 2, 30)]
    optimizer = fused_ops.optim.AdamW(params, lr=0.25, weight_decay=0)
    for param in params:
        param.grad = torch.ones(3).to("npu")
    optimizer.step()
    assert {param.data_ptr() for param in params} <= set(host(state.launches[-1].pointers[0]).tolist())
    state.queries = 0
    optimizer.step()
    assert state.queries == 0

    # A new gradient at an old one's address, in a private format.
    memory, params[0].grad = host(params[0].grad), None
    params[0].grad = _view_on(params[0].device, memory)
    state.formats[memory.data_ptr()] = FRACTAL_NZ
    optimizer.step()
    assert memory.data_ptr() not in host(state.launches[-1].pointers[0]).tolist()
    for param in params:
        torch.testing.assert_close(host(param), torch.full((3,), 0.25))


def check_settings_on_the_device():
    param = torch.ones(3).to("npu")
    param.grad, eps = torch.ones(3).to("npu"), torch.tensor(1.0).to("npu")
    optimizer = fused_ops.optim.AdamW([param], lr=0.5, eps=eps, weight_decay=torch.tensor(0.5).to("npu"))
    optimizer.step()
    torch.testing.assert_close(host(param), torch.full((3,), 0.75 - 0.5 / 2))
    host(eps).fill_(3)
    optimizer.step()
    torch.testing.assert_close(host(param), torch.full((3,), 0.375 - 0.5 / 4))


def check_norms_over_two_devices():
    """Nothing reads the NPU's memory from the host unless a tensor is offloaded."""
    params = [torch.zeros(4).to("npu"), torch.zeros(4)]
    params[0].grad, params[1].grad = torch.full((4,), 1.5).to("npu"), torch.full((4,), 2.0)
    assert host(fused_ops.foreach_norm([param.grad for param in params])).tolist() == [3, 4]
    assert host(fused_ops.clip_grad_norm_(params, 2.5)) == 5
    torch.testing.assert_close([host(param.grad) for param in params], [torch.full((4,), 0.75), torch.ones(4)])

    state.reads = 0
    fused_ops.clip_grad_norm_(params[0], 0.75)
    grads = [params[0].grad]
    fused_ops.foreach_mul_(grads, fused_ops.foreach_norm(grads))
    assert state.reads == 0
    fused_ops.clip_grad_norm_(params[0], 1.0, error_if_nonfinite=True)
    assert state.reads == 1
    torch.testing.assert_close(host(grads[0]), torch.full((4,), 0.375 * 0.75))


def check_old_tiles():
    """A table of the first release is used. Where the compiler now refuses its tile, the call still succeeds."""
    folder = Path(os.environ["FUSED_OPS_CONFIG_DIR"])
    folder.mkdir()
    shutil.copyfile(Path(__file__).parent.parent / "fixtures/table-1-ascend910b4.json", folder / "ascend910b4.json")
    tuned_tables.forget()
    fused_ops.runtime.scope.forget_plans()
    x = torch.ones(1, 4, 1152, dtype=torch.bfloat16).to("npu").requires_grad_()
    scale = torch.ones(1, 1152, dtype=torch.bfloat16).to("npu").requires_grad_()
    counts, ones = [torch.zeros(3).to("npu")], [torch.ones(3).to("npu")]

    def train():
        plans = []
        with fused_ops.runtime.scope.changed(observer=lambda plan, _: plans.append(plan)):
            out = fused_ops.modulate(x, scale, scale)
            gradient, _ = torch.autograd.grad(out, (x, scale), out.detach())
            fused_ops.foreach_addcmul_(counts, ones, ones, [1])
        assert host(gradient).eq(6).all()
        return [plan for plan in plans if plan.report.kernel != "column_sums"]

    stored = train()
    assert [plan.report.config_source for plan in stored] == ["user"] * 3
    state.refuses = lambda arguments: any(arguments == plan.call.triton_arguments for plan in stored)
    with pytest.warns(UserWarning, match="does not compile here") as caught:
        assert "user" not in [plan.report.config_source for plan in train() + train()]
    assert len(caught) == 3
    assert host(counts[0]).eq(3).all()
    state.refuses = lambda arguments: True
    with pytest.raises(triton.errors.TritonError):
        train()


def use_chip(name):
    utils = types.SimpleNamespace(get_device_properties=lambda device: {"num_aicore": 2, "num_vectorcore": 4})
    target = triton.backends.compiler.GPUTarget("npu", name, 0)
    triton.runtime.driver.set_active(types.SimpleNamespace(get_current_target=lambda: target, utils=utils))
    fused_ops.runtime.scope.forget_plans()


def check_other_chips():
    x = torch.ones(1, 4, 8).to("npu")
    for name in ("Ascend310P3", "Ascend910A", "Ascend910B", "Ascend910ProB"):
        use_chip(name)
        with pytest.warns(UserWarning, match=f"{name} is another design"), fused_ops.record_launches() as launches:
            assert host(fused_ops.modulate(x, x)).eq(2).all()
        assert [launch.backend for launch in launches] == ["torch"]
    tables = {
        "ascend910b2.json": ("Ascend910B1", "Ascend910B3", "Ascend910B4-1", "Ascend910_9391"),
        "ascend950pr_9579.json": ("Ascend950PR_9599", "Ascend910_9579"),
    }
    for table, names in tables.items():
        for name in names:
            use_chip(name)
            context = fused_ops.runtime.scope.context_for(x.device)
            assert (context.backend.name, lookup.tables_for(context)["shipped"].path.name) == ("ascend", table)


def main():
    fused_ops.backends.ASCEND.takes_any_tile_width = False  # as the interpreter does not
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

    _add_module("triton.backends.ascend", __path__=[])
    assert not fused_ops.backends.ascend.has_triton_ascend()  # the folder that an overwritten release leaves
    compiler = types.SimpleNamespace(supports_target=lambda target: False)  # since `_run` compiles nothing
    triton.backends.backends["ascend"] = types.SimpleNamespace(compiler=compiler)
    _add_module("torch_npu", get_npu_format=_get_format)  # no npu_format_cast, which can relabel its argument
    use_chip("Ascend910B4")

    # Directly and through the dispatcher, under autocast, with another device current and a private input format.
    npu_scale, state.device = in_format(scale, FRACTAL_NZ), 1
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
    values, ones = [in_format(torch.zeros(9), FRACTAL_NZ)], [torch.ones(9).to("npu")]
    fused_ops.foreach_addcmul_(values, ones, ones, [2])
    table = host(state.launches[-1].pointers[0]).tolist()
    assert values[0].data_ptr() not in table
    assert host(values[0]).eq(2).all()

    # A table is uploaded once for each stream, and a capture gets one of its own without pinning memory.
    values, tables = [values[0].clone()], []
    for state.stream, state.capturing in [(0, False), (0, False), (1, False), (1, True)]:
        fused_ops.foreach_addcmul_(values, ones, ones, [1])
        tables.append(state.launches[-1].pointers[0].data_ptr())
    assert tables[0] == tables[1]
    assert len(set(tables)) == 3
    assert host(values[0]).eq(6).all()
    state.stream, state.capturing = 0, False
    fused_ops.foreach_addcmul_(values, ones, ones, [1])
    assert state.launches[-1].pointers[0].data_ptr() == tables[0]
    state.stream, state.capturing = 1, True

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
    check_formats()
    check_settings_on_the_device()
    check_norms_over_two_devices()
    check_old_tiles()
    check_other_chips()
    print("all checks ran")


if __name__ == "__main__":
    main()
