"""What the library assumes of each private name of torch. If a new torch fails one of these, start there."""

import ast
import ctypes
import inspect
import re
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import ROOT
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace
from torch.utils.checkpoint import checkpoint, noop_context_fn
from torch.utils.flop_counter import FlopCounterMode

from fused_ops import torch_internals as internals

pytestmark = pytest.mark.every_part


def captured(function, *inputs):
    """Returns the graph that Dynamo gives a backend."""
    torch.compiler.reset()
    modules = []
    torch.compile(function, backend=lambda module, _: modules.append(module) or module.forward, fullgraph=True)(*inputs)
    return modules[0]


def names_called(function, *inputs):
    return {getattr(node.target, "__name__", "") for node in captured(function, *inputs).graph.nodes}


def test_no_other_module_uses_a_private_name_of_torch():
    """torch documents its `_foreach_` functions, which the command times as peers."""
    pattern = re.compile(r"(torch|forward_ad)(\.\w+)*\._(?!_|foreach_)")
    for path in [*(ROOT / "fused_ops").rglob("*.py"), *(ROOT / "autotune").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())) if path.name != "torch_internals.py" else ():
            if isinstance(node, ast.ImportFrom):
                assert not any(pattern.match(f"{node.module}.{alias.name}") for alias in node.names), path
            elif isinstance(node, (ast.Attribute, ast.alias)):
                assert not pattern.match(ast.unparse(node)), path


def test_every_name_has_a_test_here():
    tree, tests = ast.parse(inspect.getsource(internals)), (ROOT / __file__).read_text()
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    names += [node.targets[0].id for node in tree.body if isinstance(node, ast.Assign)]
    assert [name for name in names if f"internals.{name}" not in tests] == []


def test_leaves():
    assert internals.leaves({"a": [1, (2, None)]}) == [1, 2, None]


def test_zero_tensors():
    zeros = torch._efficientzerotensor(3)
    assert (internals.is_zero_tensor(zeros), internals.is_zero_tensor(torch.zeros(3))) == (True, False)
    assert zeros.data_ptr() == 0


def test_dynamos_examples_are_plain_fakes_and_their_views_share_an_identity():
    nodes = captured(lambda x: (x[1:], x + 1), torch.ones(3)).graph.nodes
    x, view, fresh = (node.meta["example_value"] for node in nodes if node.op != "output")
    assert (internals.is_plain_fake(x), internals.is_plain_fake(torch.ones(3))) == (True, False)
    assert internals.storage_identity(x) == internals.storage_identity(view) != internals.storage_identity(fresh)
    assert internals.storage_identity(torch.ones(3).to_sparse()) is None


def test_transforms():
    def state(x):
        flags = internals.is_wrapped_by_a_transform(x), internals.is_batched(x), internals.transforms_are_active()
        seen.append([*flags, internals.any_mode_is_active()])
        return x

    seen = []
    torch.vmap(state)(state(torch.ones(2, 3)))
    assert seen == [[False] * 4, [True] * 4]


def test_a_vectorised_jacobian_batches_its_gradients():
    def hooked(x):
        (y := x.sin()).register_hook(lambda gradient: seen.append(internals.is_batched(gradient)))
        return y

    seen = []
    torch.autograd.functional.jacobian(hooked, torch.ones(2), vectorize=True)
    assert seen == [True]


@pytest.mark.filterwarnings("ignore")
def test_modes():
    seen = []
    for mode in (FlopCounterMode(display=False), torch.device("cpu")):
        with mode:
            seen.append(internals.any_mode_is_active())
    trace(lambda x: seen.append(internals.any_mode_is_active()) or x + 1, torch.ones(1), check_trace=False)
    with forward_ad.dual_level():
        seen.append(internals.forward_mode_is_active())
    assert (seen, internals.forward_mode_is_active()) == ([True] * 4, False)


def test_the_check_of_metadata_sees_every_difference():
    x = torch.ones(2, 2)
    is_alike = internals.metadata_check([x])
    assert is_alike(torch.zeros(2, 2))
    assert not any(map(is_alike, [x.T, x.half(), x[:1], x.to("meta"), torch._neg_view(x), torch.nn.Parameter(x)]))


def test_subclass_overrides_can_be_switched_off():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            raise LookupError

    x = torch.ones(1).as_subclass(Refusing)
    with internals.without_subclass_overrides():
        assert x.item() == 1
    with pytest.raises(LookupError):
        x.item()


def test_the_graph_being_traced():
    seen = []
    module = make_fx(lambda x: seen.append(internals.graph_being_traced()) or x + 1)(torch.ones(1))
    assert (seen, internals.graph_being_traced()) == ([module.graph], None)


def test_ops():
    aten = torch.ops.aten
    ops = aten.view.default, aten._unsafe_view.default, aten.add.Tensor, aten.add_.Tensor
    assert all(isinstance(op, internals.Op) for op in ops)
    assert list(map(internals.makes_a_view, ops)) == [True, True, False, False]
    assert list(map(internals.is_pure, ops)) == [True, True, True, False]


def test_the_names_in_dynamos_graphs():
    def with_autocast(x):
        with torch.autocast("cpu"):
            return x + 1

    def with_a_tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(forward_ad.make_dual(x, x).sin()).tangent

    x = torch.ones(2)
    assert F.gelu.__module__ == internals.FUNCTIONAL_MODULE
    assert names_called(with_autocast, x) >= set(internals.AUTOCAST_SWITCHES)
    transforms = [torch.vmap(torch.sin), torch.func.grad(torch.sum), lambda x: torch.func.jvp(torch.sin, (x,), (x,))]
    for transform in [*transforms, with_a_tangent]:
        assert names_called(lambda x, transform=transform: transform(x), x) & set(internals.TRANSFORM_STARTS)


def test_a_checkpoint_keeps_its_context():
    def function(x):
        return checkpoint(torch.sin, x, use_reentrant=False, context_fn=noop_context)

    def noop_context():
        return noop_context_fn()

    torch.compiler.reset()
    modules = []
    torch.compile(function, backend=lambda module, _: modules.append(module) or (lambda x: (x,)))(torch.ones(1))
    (call,) = [node for node in modules[0].graph.nodes if isinstance(node.target, internals.HigherOrderOp)]
    assert internals.checkpoint_context_of(getattr(modules[0], call.args[0].target)).__name__ == "noop_context"


def test_inductors_settings():
    assert internals.inductor("reduce-overhead", None).config["triton.cudagraphs"]
    with torch._inductor.config.patch({"triton.cudagraphs": True}):
        assert internals.inductor_uses_cuda_graphs()
    assert not internals.inductor_uses_cuda_graphs()


def test_graph_breaks_are_counted_and_a_backend_can_be_named():
    def broken(x):
        torch._dynamo.graph_break()
        return x + 1

    before = internals.graph_breaks_so_far()
    for _ in range(2):
        internals.register_backend("only_for_a_test", lambda module, _: module.forward)
    torch.compile(broken, backend="only_for_a_test")(torch.ones(1))
    assert internals.graph_breaks_so_far() > before


def test_a_callback_runs_when_backward_ends_and_outside_any_node():
    def hook(_):
        seen.append(internals.running_autograd_node() is not None)
        internals.queue_after_backward(lambda: seen.append((x.grad.item(), internals.running_autograd_node())))

    seen, x = [], torch.ones(1, requires_grad=True)
    (y := x * 2).register_hook(hook)
    y.backward()
    assert seen == [True, (2, None)]


def test_step_hooks_come_in_torchs_order():
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    optimizer, calls = torch.optim.SGD([torch.ones(1)]), []
    registers = [optimizer.register_step_pre_hook, optimizer.register_step_post_hook]
    registers += [register_optimizer_step_pre_hook, register_optimizer_step_post_hook]
    handles = [register(lambda *_, number=number: calls.append(number)) for number, register in enumerate(registers)]
    optimizer.step()
    for hook in [hook for hooks in internals.step_hooks(optimizer) for hook in hooks]:
        hook(optimizer, (), {})
    for handle in handles:
        handle.remove()
    assert calls[:4] == calls[4:]
    assert len(calls) == 8


def test_a_scheduler_takes_the_mark_for_a_step():
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := torch.optim.SGD([torch.ones(1)]), 1)
    internals.mark_as_stepped(optimizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scheduler.step()
    assert caught == []


@pytest.mark.parametrize("value", [1.0, float("inf")])
def test_a_scalers_record(value):
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD([x := torch.ones(1, requires_grad=True)])
    scaler.scale(x * value).backward()
    assert not internals.has_unscaled(scaler, optimizer)
    scaler.unscale_(optimizer)
    assert (internals.has_unscaled(scaler, optimizer), internals.has_overflowed(scaler, optimizer)) == (True, value > 1)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_of_modules(kind):
    module = torch.nn.Identity()
    for register in (
        getattr(module, f"register_{kind}_hook"),
        getattr(torch.nn.modules.module, f"register_module_{kind}_hook"),
    ):
        with register(lambda *_: None):
            assert internals.has_hooks(module)
        assert not internals.has_hooks(module)


def test_fsdp1_marks_its_parameters():
    from torch.distributed.fsdp._common_utils import _set_fsdp_flattened

    marked, plain = torch.ones(2, 1).unbind()
    _set_fsdp_flattened(marked)
    assert (internals.is_fsdp1(marked), internals.is_fsdp1(plain)) == (True, False)


def test_fsdp2_registers_its_modules():
    from torch.distributed.fsdp._fully_shard import _fsdp_state

    module = torch.nn.Identity()
    assert module not in internals.composed_modules()
    _fsdp_state._insert_module_state(module, _fsdp_state.FSDPState())
    assert module in internals.composed_modules()


def test_the_processor():
    assert internals.has_avx512_bf16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())
    assert hasattr(ctypes.CDLL(internals.library_path()), "GOMP_parallel") == torch.backends.openmp.is_available()


@pytest.mark.integration
def test_a_repeatable_backward_runs_twice():
    torch.compiler.reset()
    x = torch.ones(3, requires_grad=True)
    with internals.repeatable_backward():
        total = torch.compile(lambda x: (x @ torch.ones(3, 3)).sin().sum())(x)
        first, second = (torch.autograd.grad(total, x, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)


def test_the_tensors_on_a_storage_are_counted():
    weight = torch.nn.Parameter(torch.ones(2))
    assert internals.tensors_on_storage(weight) == 1
    aliases = [weight.detach(), weight.data]
    assert internals.tensors_on_storage(weight) == 1 + len(aliases)


def test_a_tensor_without_memory_is_a_gradient_that_sees_every_op():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise OverflowError

    weight = torch.ones(2, requires_grad=True)
    weight.grad = internals.without_memory(Refusing, weight.shape, weight.dtype, weight.device)
    with pytest.raises(OverflowError):
        weight.sum().backward()


def test_a_hook_knows_who_called_it():
    seen, weight = [], torch.ones(1, requires_grad=True)

    @torch.compiler.disable
    def hook(_):
        seen.append((internals.is_accumulating_a_gradient(), internals.is_in_compiled_autograd()))

    hook(weight)
    weight.register_post_accumulate_grad_hook(hook)
    weight.sum().backward()
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        weight.sum().backward()
    assert seen == [(False, False), (True, False), (True, True)]


def test_a_scaled_loss_has_the_scalers_own_factor():
    scaler, weight = torch.amp.GradScaler("cpu"), torch.ones(2, requires_grad=True)
    assert internals.constant_factor(scaler.scale(weight.sum()).grad_fn) is internals.loss_scale_of(scaler) is not None
    assert internals.constant_factor((weight[0] * weight[1]).grad_fn) is None


def test_the_jobs_store(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        for part in "ab":
            internals.job_store().append("key", part)
        assert internals.job_store().get("key") == b"ab"
    finally:
        torch.distributed.destroy_process_group()
