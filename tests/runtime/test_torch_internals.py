"""What the library assumes of each private name of torch. If a new torch fails one of these, start there."""

import ast
import ctypes
import gc
import inspect
import re
import types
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
    assert [name for name in names if f"internals.{name}" not in tests and name[0] != "_"] == []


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


def test_swapping_the_grad_mode():
    with torch.enable_grad():
        assert [internals.swap_grad_mode(mode) for mode in (False, False, True)] == [True, False, False]
        assert torch.is_grad_enabled()


def test_the_check_of_metadata_sees_every_difference():
    x = torch.ones(2, 2)
    is_alike = internals.metadata_check([x])
    assert is_alike(torch.zeros(2, 2))
    assert not any(map(is_alike, [x.T, x.half(), x[:1], x.to("meta"), torch._neg_view(x), torch.nn.Parameter(x)]))
    assert not any(map(is_alike, [torch._efficientzerotensor(2, 2), x.to_sparse(), None]))
    assert not internals.metadata_check([x, x])(x, x)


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


def test_function_modes_but_a_default_device_are_seen_and_ours_can_be_left():
    class ForBackward(torch.overrides.TorchFunctionMode):
        sees_only_backward = True

    with torch.device("cpu"):
        assert not internals.has_function_modes()
        with ForBackward():
            assert internals.has_function_modes()
            with internals.without_modes_for_backward():
                assert not internals.has_function_modes()


def test_every_recorder_is_seen():
    def function(x):
        seen.append(internals.is_being_recorded())
        return x + 1

    seen, x = [], torch.ones(1)
    function(x)
    make_fx(function)(x)
    torch.fx.symbolic_trace(function)
    trace(function, x, check_trace=False)
    assert seen == [False, True, True, True]


def test_the_modes_that_a_graph_switches_are_restored_after_an_error():
    def switching(x):
        with torch.no_grad(), torch.autocast("cpu"):
            return x @ x

    def fail():
        torch.autocast("cpu").__enter__()
        torch.set_grad_enabled(False)
        raise OverflowError

    assert internals.GRAD_SWITCH in internals.MODE_SWITCHES
    assert set(internals.MODE_SWITCHES) <= names_called(switching, torch.ones(2, 2, requires_grad=True))
    with pytest.raises(OverflowError), internals.restoring_modes_after_an_error():
        fail()
    assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == (True, False)
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


def test_what_dynamo_notes_on_inputs():
    x = torch.ones(2, 3)
    assert not internals.has_a_marked_last_size(x)
    torch._dynamo.mark_dynamic(x, 1)
    assert internals.has_a_marked_last_size(x)

    def backend(module, _):
        old = module.graph.find_nodes(op="placeholder")[0]
        internals.copy_source(old, new := torch.fx.Graph().placeholder("x"))
        sources.append((new._dynamo_source, old._dynamo_source))
        return module.forward

    sources = []
    torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(2))
    assert sources[0][0] is sources[0][1]


def test_a_backend_can_learn_of_a_break_and_of_the_end_of_the_call():
    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    def backend(module, _):
        seen.append(found := internals.break_after(module))
        if found:
            internals.outermost_compiled_call().at_exit.append(lambda: seen.append("end"))
        return module.forward

    seen = []
    torch.compile(function, backend=backend)(torch.ones(2))
    assert seen[0].place == f"{__file__}:{function.__code__.co_firstlineno + 2}"
    assert seen[1:] == [None, "end"]
    assert internals.outermost_compiled_call() is None


class Driver:
    """Runs a function under Dynamo as `patch` does, and keeps its graphs."""

    def __init__(self, after=lambda answer, frame: answer):
        self.graphs, self.after = [], after
        self.convert = internals.frame_converter(lambda module, _: self.graphs.append(module) or module.forward)

    def __call__(self, frame, *others):
        if internals.is_never_traced(frame.f_code):
            return self.convert(frame, *others)
        if frame.f_code.co_filename != __file__:
            return internals.untraced(True)
        with internals.tracing_with({"assume_static_by_default": False, "no such setting": 1}):
            with internals.with_dynamo_corrected(print), internals.breaking_at([hook]):
                return self.after(self.convert(frame, *others), frame)

    def run(self, function, *inputs):
        set_callback = internals.frame_callback_setter()
        earlier = set_callback(self)
        try:
            return function(*inputs)
        finally:
            set_callback(earlier)


def hook(x):
    return x


def test_dynamo_traces_with_our_settings_under_a_mode_and_breaks_where_we_say():
    def function(x):
        return hook(x.sin()).cos() * len(x.tolist())

    driver = Driver()
    with FlopCounterMode(display=False):
        torch.testing.assert_close(driver.run(function, torch.zeros(2)), torch.full([2], 2.0))
    ends = [internals.break_after(graph).reason for graph in driver.graphs[:2]]
    assert ("disable" in ends[0], "values" in ends[1] or "tolist" in ends[1]) == (True, True), ends
    assert torch._dynamo.config.assume_static_by_default
    assert internals.is_never_traced(torch.nn.Linear.forward.__code__)


def test_a_frame_that_is_left_untraced_is_offered_again():
    offered = []
    driver = Driver(lambda answer, frame: offered.append(internals.was_traced(answer)) or internals.untraced(False))
    for _ in range(2):
        driver.run(lambda x: x.sin(), torch.ones(2))
    assert offered == [True, True]


def test_a_guard_can_be_added_and_can_ask_another():
    def after(answer, frame):
        checks.append(internals.guards_of(answer))
        if len(checks) == 2:
            internals.add_guard(answer, lambda variables: seen.append(checks[0](variables)) or True)
        return answer

    def function(x):
        return x.sin()

    checks, seen, x = [], [], torch.ones(2)
    first, second = Driver(after), Driver(after)
    for driver in (first, second, second):
        driver.run(function, x)
    assert seen == [True]


def test_nodes_are_numbered_in_the_order_that_they_are_made():
    number = internals.next_node_number()
    assert internals.node_number(torch.ones(1, requires_grad=True).sin().grad_fn) == number


def test_a_modules_children_and_hooks():
    module, calls = torch.nn.Sequential(torch.nn.Identity()), []
    assert internals.children_of(module) == {"0": module[0]}
    registers = [module.register_forward_hook, module.register_forward_pre_hook]
    registers += [module.register_full_backward_hook, module.register_full_backward_pre_hook]
    assert len(registers) == len(internals._HOOKS)
    for register in registers:
        with register(hook):
            assert (internals.has_own_hooks(module), internals.own_hooks(module)) == (True, [hook])
    assert not internals.has_own_hooks(module)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1)):
        with module.register_forward_hook(lambda *_: calls.append(2)):
            assert internals.has_global_hooks()
            with internals.without_hooks([module]):
                module(torch.ones(1))
            assert not calls
            module(torch.ones(1))
    assert (calls, internals.has_global_hooks()) == ([1, 1, 2], False)


def test_a_tree_is_taken_apart_and_put_together():
    for tree in (x := torch.ones(1), (x, [None, 2])):
        assert internals.unflattened(*internals.flattened(tree)) == tree


def test_a_write_to_a_view_counts_for_its_base():
    x = torch.ones(2)
    x.detach()[0] = 2
    assert internals.version_of(x) == 1


def test_an_op_with_no_overload_named_is_pure_if_all_are():
    assert isinstance(torch.ops.aten.relu, internals.Overloads)
    assert (internals.is_pure(torch.ops.aten.isnan.default), internals.is_pure(torch.ops.aten.add)) == (True, False)


def test_a_dict_has_a_new_version_after_each_kind_of_change():
    class Owner:
        pass

    module = types.ModuleType("module")
    dicts = [vars(module), *gc.get_referents(vars(Owner))]
    for place, owner in enumerate([module, Owner]):
        for change in [lambda one: setattr(one, "name", object())] * 100 + [lambda one: delattr(one, "name")]:
            before = internals.versions_of_dicts(dicts)
            assert internals.versions_of_dicts(dicts) == before
            change(owner)
            assert internals.versions_of_dicts(dicts)[place] != before[place]


def test_fused_adamw_takes_a_step():
    param = torch.zeros(3)
    lists = [[param], [torch.ones(3)], [torch.zeros(3)], [torch.zeros(3)], [], [torch.ones(())]]
    settings = {"lr": 0.5, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.0, "eps": 1e-8}
    internals.fused_adamw()(*lists, **settings, amsgrad=False, maximize=False)
    torch.testing.assert_close(param, torch.full((3,), -0.5))
