"""Every private name of torch that the library uses. tests/runtime/test_torch_internals.py tests what each assumes.

Most are looked up only when they are called, so that a change in torch spares the features that do not need them.
"""

import collections
import contextlib
import ctypes
import enum
import functools
import inspect
import logging
import os
import sys
import traceback
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node, _symbolic_trace
from torch.utils import _pytree

Op = torch._ops.OpOverload
Overloads = torch._ops.OpOverloadPacket
HigherOrderOp = torch._ops.HigherOrderOperator

# As Dynamo's graphs name them
FUNCTIONAL_MODULE = "torch._C._nn"
AUTOCAST_SWITCHES = ("_enter_autocast", "_exit_autocast")
GRAD_SWITCH = "_set_grad_enabled"
MODE_SWITCHES = (*AUTOCAST_SWITCHES, GRAD_SWITCH)
# It starts each of vmap, torch.func's derivatives and forward mode with one of these calls.
TRANSFORM_STARTS = ("_vmap_increment_nesting", "_grad_increment_nesting", "_jvp_increment_nesting", "_enter_dual_level")

_NOTHING = contextlib.nullcontext()
_is_fx_tracing = getattr(_symbolic_trace, "is_fx_symbolic_tracing", _symbolic_trace.is_fx_tracing)

# Tensors


def leaves(tree: object) -> list[Any]:
    return _pytree.tree_leaves(tree)


def flattened(tree: object) -> tuple[list[Any], Any]:
    """Returns the leaves, and the structure that `unflattened` takes."""
    return ([tree], None) if isinstance(tree, Tensor) else _pytree.tree_flatten(tree)


def unflattened(leaves: list[Any], structure: Any) -> Any:
    return leaves[0] if structure is None else _pytree.tree_unflatten(leaves, structure)


def version_of(tensor: Tensor) -> int:
    """Returns how often the tensor, or any view of it, has been written to."""
    return 0 if tensor.is_inference() else tensor._version


def is_zero_tensor(tensor: Tensor) -> bool:
    """Returns whether it is one of autograd's tensors of zeros, which have no memory."""
    return tensor._is_zerotensor()


def is_plain_fake(tensor: Tensor) -> bool:
    return type(tensor) is FakeTensor


def is_wrapped_by_a_transform(tensor: Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_batched(tensor: Tensor) -> bool:
    """Returns whether vmap, or autograd's older form of it, has given the tensor a hidden dimension."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor)


def storage_identity(tensor: Tensor) -> int | None:
    """Returns a number that only the views of one storage share, even if that has no memory."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


def tensors_on_storage(tensor: Tensor) -> int:
    """Returns how many tensors share this one's memory, itself included."""
    storage = tensor.untyped_storage()  # this object holds the memory too
    if hasattr(torch._C, "_storage_Use_Count"):
        return torch._C._storage_Use_Count(storage._cdata) - 1
    # torch 2.7 has that only in builds for CUDA. The count follows the pointer to the object's virtual table.
    return ctypes.c_uint32.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value - 1


def without_memory(kind: type[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns an instance of a subclass that has `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def metadata_check(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """Returns a test, in C++, of whether other tensors have these types, dispatch keys, dtypes, shapes and strides."""
    guards = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    return guards and guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


# Modes


def any_mode_is_active() -> bool:
    """Returns whether a dispatch mode, a function mode, a transform or the JIT's tracer would have to see an op."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def swap_grad_mode(is_enabled: bool) -> bool:
    """Sets the grad mode, and returns the earlier one. `torch.no_grad()` takes five times as long."""
    earlier = torch.is_grad_enabled()
    torch._C._set_grad_enabled(is_enabled)
    return earlier


def transforms_are_active() -> bool:
    return torch._C._are_functorch_transforms_active()


def forward_mode_is_active() -> bool:
    return forward_ad._current_level >= 0


def without_subclass_overrides() -> contextlib.AbstractContextManager[None]:
    return torch._C.DisableTorchFunctionSubclass()


def has_function_modes() -> bool:
    """Returns whether a TorchFunctionMode is active, other than that of a default device."""
    if not torch._C._is_torch_function_mode_enabled():
        return False
    return any(type(mode).__name__ != "DeviceContext" for mode in torch.overrides._get_current_function_mode_stack())


def without_modes_for_backward() -> contextlib.AbstractContextManager[Any]:
    """Steps outside the innermost TorchFunctionMode, if that says that it `sees_only_backward`."""
    if getattr(torch.overrides._get_current_function_mode(), "sees_only_backward", False):
        return torch.overrides._pop_mode_temporarily()
    return _NOTHING


def is_being_recorded() -> bool:
    """Returns whether the JIT, torch.fx or torch.export is recording the calls, or tensors are fake."""
    if torch._C._is_tracing() or _is_fx_tracing():
        return True
    keys = torch._C._TorchDispatchModeKey
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        torch._C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL)
    )


@contextlib.contextmanager
def restoring_modes_after_an_error() -> Iterator[None]:
    """Restores grad mode and autocast. Autocast keeps its cached weights until it has been left as often as entered."""
    devices = ["cpu", "cuda", *([torch._C._get_privateuse1_backend_name()] if hasattr(torch, "npu") else [])]
    autocast = [(device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in devices]
    has_grad, depth = torch.is_grad_enabled(), torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    try:
        yield
    except BaseException:
        torch.set_grad_enabled(has_grad)
        for device, is_enabled, dtype in autocast:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        for _ in range(torch.autocast_increment_nesting() - depth + 1):
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()
        raise


# Compilation


def graph_being_traced() -> Graph | None:
    """Returns the graph that AOTAutograd, or `make_fx`, is recording."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return None if mode is None else mode.tracer.graph


def makes_a_view(op: Op) -> bool:
    return op.is_view or op is torch.ops.aten._unsafe_view.default


def is_pure(op: Op | Overloads) -> bool:
    schemas = [op._schema] if isinstance(op, Op) else op._schemas.values()
    return all(not schema.is_mutable and schema.returns for schema in schemas)


def inductor(mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    """Returns the backend that torch.compile itself makes, so that the settings are read in the same way."""
    return torch._TorchCompileInductorWrapper(mode, options, dynamic=None)


def inductor_uses_cuda_graphs() -> bool:
    from torch._inductor import config

    return bool(config.triton.cudagraphs)


def repeatable_backward() -> contextlib.AbstractContextManager[Any]:
    """What is compiled inside this does not reuse its saved tensors' memory, so its backward can run more than once."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)


def graph_breaks_so_far() -> int:
    from torch._dynamo.utils import counters

    return counters["graph_break"].total() + counters["unimplemented"].total()


def checkpoint_context_of(region: GraphModule) -> Callable[..., Any] | None:
    return region.meta.get("_checkpoint_context_fn")


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """Does nothing if torch knows the name already."""
    if name not in torch.compiler.list_backends(exclude_tags=()):
        torch._dynamo.register_backend(backend, name=name)


def copy_source(old: Node, new: Node) -> None:
    """Gives a copy of a graph's input the note of where Dynamo found it."""
    if hasattr(old, "_dynamo_source"):
        vars(new)["_dynamo_source"] = old._dynamo_source


def has_a_marked_last_size(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() - 1 in getattr(value, "_dynamo_dynamic_indices", ())


class GraphBreak(NamedTuple):
    reason: str
    place: str  # file:line


def break_after(module: GraphModule) -> GraphBreak | None:
    """Returns the graph break that ends one of Dynamo's graphs."""
    end: Any = getattr(module, "compile_subgraph_reason", None)
    if end is None or not end.graph_break:
        return None
    frames = [frame for frame in end.user_stack if "/torch/nn/" not in frame.filename]
    return GraphBreak(end.reason, f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "an unknown line")


class CompiledCall(NamedTuple):
    compiled: object  # stands for the function that `torch.compile` returned
    at_exit: list[Callable[[], None]]


def outermost_compiled_call() -> CompiledCall | None:
    """Returns the running call of a function that `torch.compile` returned."""
    found = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is vars(torch._dynamo.eval_frame) and "cleanups" in frame.f_locals:
            found = CompiledCall(frame.f_locals["self"], frame.f_locals["cleanups"])
    return found


# Dynamo, with no torch.compile around it


def frame_callback_setter() -> Callable[[Any], Any]:
    """Returns the function that sets what Python asks about each new frame, and returns the earlier setting."""
    return torch._C._dynamo.eval_frame.set_eval_frame


def frame_converter(backend: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that takes the arguments of such a callback, and traces the frame."""
    from torch._dynamo import convert_frame
    from torch._dynamo.hooks import Hooks

    hooks = Hooks()
    convert = convert_frame.convert_frame(backend, hooks)
    vars(convert)["_export"] = True  # all that this changes here is that it traces under a dispatch mode too
    return convert_frame.catch_errors_wrapper(convert, hooks)


def versions_of_dicts(dicts: Iterable[dict[str, Any]]) -> list[int]:
    """Returns a number for each dict that changes whenever one of its items does."""
    return list(map(torch._C._dynamo.guards.dict_version, dicts))


def is_never_traced(code: types.CodeType) -> bool:
    """Returns whether Dynamo starts no graph in this code, as in most of torch's own."""
    return torch._dynamo.trace_rules.check(code)


def was_traced(answer: Any) -> bool:
    return answer.guarded_code is not None


def guards_of(answer: Any) -> Callable[[Any], bool]:
    """Returns the test of whether a traced frame's graph suits other local variables."""
    return answer.guarded_code.guard_manager.check


def add_guard(answer: Any, guard: Callable[[Any], bool]) -> None:
    """Adds a test of the local variables, which runs when Dynamo's own have passed."""

    def as_outside(variables: Any) -> bool:
        with torch._C._EnableTorchFunction():  # which Dynamo has switched off meanwhile
            return guard(variables)

    add = answer.guarded_code.guard_manager.root.add_epilogue_lambda_guard
    takes_a_stack = "arg2" in add.__doc__
    add(as_outside, ["no earlier graph suits it"], *[None] * takes_a_stack)


@functools.cache
def untraced(with_callees: bool) -> Any:
    """Returns the callback's answer for a frame that runs as it is. Dynamo does not remember it."""
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP if with_callees else FrameAction.DEFAULT)
    return ConvertFrameReturn(strategy, apply_to_code=False)


@contextlib.contextmanager
def tracing_with(settings: dict[str, Any]) -> Iterator[None]:
    """Applies those of Dynamo's settings that this torch has, and keeps it quiet."""
    from torch.fx.experimental import _config

    known = {name: value for name, value in settings.items() if hasattr(torch._dynamo.config, name)}
    silenced = logging.root.manager.disable
    with torch._dynamo.convert_frame.compile_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if "TORCH_LOGS" not in os.environ:
            logging.disable(logging.ERROR)
        try:
            with torch._dynamo.config.patch(known), _config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
                yield
        finally:
            logging.disable(silenced)


def _refuse_tolist(*_: object, **__: object) -> None:
    raise torch._dynamo.exc.Unsupported("it reads a tensor's values")


def _guard_on_code_alone(builder: Any, guard: Any) -> None:
    value = builder.get(guard.name)
    is_a_helper = isinstance(type(value).__call__, types.FunctionType) and not isinstance(value, type)
    if isinstance(value, types.MethodType) and isinstance(value.__self__, torch.nn.Module):
        builder.TYPE_MATCH(guard)
        builder._guard_on_attribute(guard, "__func__", type(builder).ID_MATCH)
    elif (
        is_a_helper
        and not torch._dynamo.trace_rules.lookup_callable(value)
        and not type(value).__module__.startswith("torch")
    ):
        builder.TYPE_MATCH(guard)
    else:
        builder.ID_MATCH(guard)


def _guarding_constants(read_attribute: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps Dynamo's reading of a class's attribute, so that a graph holds only while a constant there is the same."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables import ConstantVariable

    def read_and_guard(kind: Any, tracer: Any, name: str) -> Any:
        found = read_attribute(kind, tracer, name)
        if kind.source is not None and found.source is None and not name.startswith("__"):
            value = inspect.getattr_static(kind.value, name, object())
            if isinstance(value, enum.Enum):
                install_guard(AttrSource(kind.source, name).make_guard(GuardBuilder.ID_MATCH))
            elif ConstantVariable.is_literal(value):
                install_guard(AttrSource(kind.source, name).make_guard(GuardBuilder.CONSTANT_MATCH))
        return found

    return read_and_guard


@contextlib.contextmanager
def with_dynamo_corrected(on_custom_function: Callable[[Any], None]) -> Iterator[None]:
    """Changes what Dynamo does where that would cost a right result or a fusion."""
    from torch._dynamo.guards import CheckFunctionManager, GuardBuilder
    from torch._dynamo.variables import AutogradFunctionVariable, TensorVariable, UserDefinedClassVariable

    def refuse_custom_function(variable: Any, *_: object, **__: object) -> None:
        on_custom_function(variable.fn_cls)
        raise torch._dynamo.exc.Unsupported("it calls a custom autograd function")

    make_guards = CheckFunctionManager.__init__
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

    def make_guards_as_called(*args: Any, **kwargs: Any) -> None:
        with torch._C._ForceDispatchKeyGuard(*keys):
            make_guards(*args, **kwargs)

    changes: list[tuple[type, str, Callable[..., None]]] = [
        # Its copy of an `autograd.Function` lacks the second derivative.
        (AutogradFunctionVariable, "call_apply", refuse_custom_function),
        # torch 2.7 traces this to numbers with no value, and gives up later, in the loop that uses them.
        (TensorVariable, "method_tolist", _refuse_tolist),
    ]
    if torch._C._len_torch_dispatch_stack():
        # It steps outside the modes to trace, and its guards on tensors would then never hold under them.
        changes.append((CheckFunctionManager, "__init__", make_guards_as_called))
    if torch.__version__ < "2.10":  # type: ignore[operator]
        # A graph would serve one block alone, by the identity of its processor or of an adapter's bound method.
        changes.append((GuardBuilder, "FUNCTION_MATCH", _guard_on_code_alone))
    if torch.__version__ < "2.12":  # type: ignore[operator]
        # A graph would keep a setting that lives on a class, as diffusers' choice of attention does.
        guarding = _guarding_constants(UserDefinedClassVariable.var_getattr)
        changes.append((UserDefinedClassVariable, "var_getattr", guarding))
    kept = [vars(kind)[name] for kind, name, _ in changes]
    for kind, name, method in changes:
        setattr(kind, name, method)
    try:
        yield
    finally:
        for (kind, name, _), method in zip(changes, kept, strict=True):
            setattr(kind, name, method)


@contextlib.contextmanager
def breaking_at(functions: Iterable[types.FunctionType]) -> Iterator[None]:
    """Makes Dynamo end its graph before a call that leads to one of these functions."""
    unmarked = [function for function in functions if not hasattr(function, "_torchdynamo_disable")]
    for function in unmarked:
        vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="it is a hook")
    try:
        yield
    finally:
        for function in unmarked:
            del vars(function)["_torchdynamo_disable"], vars(function)["_torchdynamo_disable_msg"]


# Autograd and optimizers


def fused_adamw() -> Callable[..., None]:
    """Returns the function behind torch's fused AdamW, which the command times as a peer."""
    return torch._fused_adamw_


def next_node_number() -> int:
    """Returns the number that autograd will give to the next node that this thread makes."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def queue_after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_autograd_node() -> Any:
    return torch._C._current_autograd_node()


def is_accumulating_a_gradient() -> bool:
    """Returns whether autograd itself, compiled or not, has called the hook that is running."""
    return type(running_autograd_node()).__name__ == "AccumulateGrad" or is_in_compiled_autograd()


def is_in_compiled_autograd() -> bool:
    return torch._dynamo.compiled_autograd.in_compiled_autograd_region


def constant_factor(node: Any) -> Tensor | None:
    """Returns the tensor by which an autograd node multiplies, if that needs no gradient."""
    is_a_product = node.name() == "MulBackward0" and node.next_functions[1][0] is None
    return node._saved_other if is_a_product else None


def loss_scale_of(scaler: Any) -> Tensor | None:
    return getattr(scaler, "_scale", None)


def job_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def step_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """Returns the hooks that come before a step and those that come after, in the order that torch calls them."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    before = [*_global_optimizer_pre_hooks.values(), *optimizer._optimizer_step_pre_hooks.values()]
    return before, [*optimizer._optimizer_step_post_hooks.values(), *_global_optimizer_post_hooks.values()]


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Without this mark, a scheduler warns that it was stepped first."""
    vars(optimizer)["_opt_called"] = True


def has_unscaled(scaler: Any, optimizer: torch.optim.Optimizer) -> bool:
    return scaler._per_optimizer_states[id(optimizer)]["stage"].name != "READY"


def has_overflowed(scaler: Any, optimizer: torch.optim.Optimizer) -> bool:
    """torch_npu's scaler also keeps a flag of its own."""
    flags = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values()
    return bool(getattr(scaler, "_has_overflow", False) or any(flags))


# Modules


_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def has_own_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def own_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return [hook for name in _HOOKS for hook in getattr(module, name).values()]


def has_global_hooks() -> bool:
    every = torch.nn.modules.module
    return bool(
        every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


@contextlib.contextmanager
def without_hooks(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Hides these modules' own hooks, and the hooks for all modules."""
    places = [(vars(module), name) for module in modules for name in _HOOKS]
    places += [(vars(torch.nn.modules.module), f"_global{name}") for name in _HOOKS if has_global_hooks()]
    kept = [names[name] for names, name in places]
    for names, name in places:
        names[name] = collections.OrderedDict()
    try:
        yield
    finally:
        for (names, name), hooks in zip(places, kept, strict=True):
            names[name] = hooks


def is_fsdp1(param: Tensor) -> bool:
    """FSDP1's parameters are plain tensors that hold one rank's part, with an attribute that says so."""
    return getattr(param, "_fsdp_flattened", False)


def composed_modules() -> list[torch.nn.Module]:
    """Returns every live module to which FSDP2, or another composable wrapper, has been applied."""
    from torch.distributed._composable_state import _module_state_mapping

    return list(_module_state_mapping)


# The processor


def has_avx512_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def library_path() -> str:
    """Returns the shared library through whose dependencies torch's OpenMP runtime can be found."""
    return torch._C.__file__
