"""Every private name of torch that the library uses. tests/runtime/test_torch_internals.py tests what each assumes.

Most are looked up only when they are called, so that a change in torch spares the features that do not need them.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule
from torch.utils import _pytree

Op = torch._ops.OpOverload
HigherOrderOp = torch._ops.HigherOrderOperator

# As Dynamo's graphs name them
FUNCTIONAL_MODULE = "torch._C._nn"
AUTOCAST_SWITCHES = ("_enter_autocast", "_exit_autocast")
# It starts each of vmap, torch.func's derivatives and forward mode with one of these calls.
TRANSFORM_STARTS = ("_vmap_increment_nesting", "_grad_increment_nesting", "_jvp_increment_nesting", "_enter_dual_level")

# Tensors


def leaves(tree: object) -> list[Any]:
    return _pytree.tree_leaves(tree)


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
    holders = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return holders - 1  # the storage's Python object holds it too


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


def transforms_are_active() -> bool:
    return torch._C._are_functorch_transforms_active()


def forward_mode_is_active() -> bool:
    return forward_ad._current_level >= 0


def without_subclass_overrides() -> contextlib.AbstractContextManager[None]:
    return torch._C.DisableTorchFunctionSubclass()


# Compilation


def graph_being_traced() -> Graph | None:
    """Returns the graph that AOTAutograd, or `make_fx`, is recording."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return None if mode is None else mode.tracer.graph


def makes_a_view(op: Op) -> bool:
    return op.is_view or op is torch.ops.aten._unsafe_view.default


def is_pure(op: Op) -> bool:
    return not op._schema.is_mutable and bool(op._schema.returns)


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


# Autograd and optimizers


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
    """Returns the tensor by which an autograd node multiplies a single number, if it is such a product."""
    is_a_product = node.name() == "MulBackward0" and node.next_functions[1][0] is None
    return node._saved_other if is_a_product and math.prod(node._input_metadata[0].shape) == 1 else None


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


def has_hooks(module: torch.nn.Module) -> bool:
    """Returns whether a call of the module runs any hook, its own or one for all modules."""
    every = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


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
