"""Traces one method of a block's class with Dynamo, and runs what the rewriter makes of it.

It drives Dynamo itself, and not through `torch.compile`. So its settings hold only while it traces, its failures leave
no mark on the user's code, and the user's own stance does not reach it.
"""

import collections
import contextlib
import gc
import itertools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.autograd.function import FunctionCtx
from torch.fx import GraphModule

from fused_ops import torch_internals
from fused_ops.patching import checkpointing, guards, sites
from fused_ops.patching.marks import Findings, Mark
from fused_ops.rewrite.options import RewriteOptions
from fused_ops.rewrite.regions import runnable
from fused_ops.rewrite.report import Expression, publish
from fused_ops.rewrite.rewriting import rewrite

# How often one model may have the same code traced. Gradients, autocast, a batch of one and strides each double it.
MOST_TRACES = 32
_MOST_FRUITLESS_TRACES = 4  # of code below the block's method, in which nothing is fused
_COST_OF_A_FAILURE = 16  # in traces. The first may be due to a bad input

_SETTINGS = {
    # Every size is dynamic, and none is taken for another that it happens to equal.
    **{"assume_static_by_default": False, "automatic_dynamic_shapes": False},
    # Guards that Dynamo saves by default
    **{"skip_nnmodule_hook_guards": False, "skip_fsdp_guards": False, "guard_nn_modules": True},
    **{"skip_tensor_guards_with_matching_dict_tags": False, "use_recursive_dict_tags_for_guards": False},
    # With dynamic sizes, filling this cache takes far longer than its few hits save.
    "fake_tensor_cache_enabled": False,
    # We count the traces, and catch the errors.
    **{"recompile_limit": 2**16, "accumulated_recompile_limit": 2**16, "error_on_recompile": False},
    **{"suppress_errors": False, "optimize_ddp": False},
    **{"capture_scalar_outputs": False, "capture_dynamic_output_shape_ops": False},
}


class _Call(NamedTuple):
    block: nn.Module
    mark: Mark


class _Running(threading.local):
    call: Any = None


_running = _Running()


def _private_copy(function: Any) -> Callable[..., Any]:
    """Dynamo keeps its graphs on a code object, and the user's own `torch.compile` must not meet ours."""
    code = function.__code__.replace(co_name=f"patched_{function.__name__}")
    twin = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


@contextlib.contextmanager
def _collecting_garbage() -> Iterator[None]:
    """Tracing leaves cycles that hold the weights. Setting all older objects aside makes the collection quick."""
    is_ours_to_freeze = gc.get_freeze_count() == 0
    if is_ours_to_freeze:
        gc.freeze()
    try:
        yield
        gc.collect()
    finally:
        if is_ours_to_freeze:
            gc.unfreeze()


def _first_line(text: object) -> str:
    return next((line for line in str(text).splitlines() if line.strip()), "")[:200]


class Tracer:
    """Serves every block of one class that has these peculiarities, until some code that it has traced is replaced."""

    def __init__(
        self, method: Callable[..., Any], peculiarities: guards.Peculiarities, is_checkpointed_whole: bool
    ) -> None:
        self.method, self.peculiarities = method, peculiarities
        self._is_checkpointed_whole = is_checkpointed_whole  # if a checkpoint of ours is open, it is around this method
        self.namespaces = guards.Namespaces()
        self._function = _private_copy(method)
        self._convert = torch_internals.frame_converter(self._backend)
        self._on_frame = self._trace_frame  # Dynamo tells backends apart by this object
        self._untraced: dict[types.CodeType, bool] = {}  # whether all that it calls runs untraced too
        self._obstacles: dict[types.CodeType, Findings] = {}
        self._checks = collections.defaultdict[types.CodeType, list[Any]](list)  # of each graph, oldest first
        self._has_fused = False
        self._code = self._function.__code__  # that is being traced

    def run(self, mark: Mark, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, _running.call = _running.call, _Call(block, mark)
        set_callback = torch_internals.frame_callback_setter()
        earlier = set_callback(self._on_frame)
        try:
            return self._function(block, *args, **kwargs)
        finally:
            set_callback(earlier)
            _running.call = outer

    def _trace_frame(self, frame: Any, *of_dynamo: Any) -> Any:
        """Dynamo calls this for each frame that has no graph to suit it."""
        code, call = frame.f_code, _running.call
        if code in self._untraced:
            if code in self._obstacles:
                call.mark.findings[self._obstacles[code]] = None
            return torch_internals.untraced(with_callees=self._untraced[code])
        if torch_internals.is_never_traced(code):
            if code.co_name == "forward":  # Newer torch traces that of its own layers after all, if they have hooks.
                return torch_internals.untraced(with_callees=False)
            return self._convert(frame, *of_dynamo)
        hooks = self._hooks_of(call.block)
        by_code = {function.__code__: with_callees for function, with_callees in hooks.items()}
        if code in by_code:
            self._untraced |= by_code
            return torch_internals.untraced(with_callees=by_code[code])
        if any(isinstance(value, FunctionCtx) for value in frame.f_locals.values()):
            self._untraced[code] = True
            return torch_internals.untraced(with_callees=True)
        if not self._may_trace(code, call.mark):
            return torch_internals.untraced(with_callees=False)

        self.namespaces.watch_classes_behind([call.block, *frame.f_locals.values()])
        with (
            _collecting_garbage(),
            torch_internals.tracing_with(_SETTINGS),
            torch_internals.breaking_at(hooks),
            torch_internals.with_dynamo_corrected(sites.route_custom_function),
        ):
            return self._converted(frame, of_dynamo, call.mark)

    def _hooks_of(self, block: nn.Module) -> dict[types.FunctionType, bool]:
        """Hooks run as they are, between graphs. Returns each one's function, and whether that goes for its callees."""
        modules = guards.members(block)
        hooked = [modules[number] for number in self.peculiarities.hooked if number < len(modules)]
        wrappers = {module: wrapper for module in hooked if (wrapper := guards.wrapper_of(module))}
        wraps_only_leaves = not any(torch_internals.children_of(module) for module in wrappers)
        hooks = [(hook, True) for module in hooked for hook in torch_internals.own_hooks(module)]
        hooks += [(wrapper, wraps_only_leaves) for wrapper in wrappers.values()]
        return {function: whole for hook, whole in hooks if (function := guards.function_of(hook))}

    def _counted_as(self, code: types.CodeType) -> object:
        return self.method if code is self._function.__code__ else code

    def _may_trace(self, code: types.CodeType, mark: Mark) -> bool:
        """Past the limit, a method is retired from its next call on, so that no call changes its path halfway."""
        family, key = mark.family, self._counted_as(code)
        if key is self.method or key in family.fruitful:
            if family.traces[key] + 1 >= MOST_TRACES:
                family.retired.add(self.method)
            return family.traces[key] < 2 * MOST_TRACES
        # Old releases of torch would give one module's graph to another whose method has been replaced.
        return family.traces[key] < _MOST_FRUITLESS_TRACES and not self.peculiarities.replaced_methods

    def _convert_either_way(self, frame: Any, of_dynamo: tuple[Any, ...]) -> Any:
        """Floats are inputs of the graph, so that a new value needs no trace. Dynamo fails on some code that way."""
        try:
            return self._convert(frame, *of_dynamo)
        except Exception:
            with torch_internals.tracing_with({"specialize_float": True}):
                return self._convert(frame, *of_dynamo)

    def _converted(self, frame: Any, of_dynamo: tuple[Any, ...], mark: Mark) -> Any:
        code, key = frame.f_code, self._counted_as(frame.f_code)
        mark.family.traces[key] += 1
        self._has_fused, self._code = False, code
        try:
            result = self._convert_either_way(frame, of_dynamo)
        except Exception as error:
            mark.family.traces[key] += _COST_OF_A_FAILURE
            if mark.family.traces[self.method] >= MOST_TRACES:
                mark.family.retired.add(self.method)
            cause = getattr(error, "inner_exception", error)
            mark.findings[Findings(obstacle=f"tracing raised {type(cause).__name__}: {_first_line(cause)}")] = None
            return torch_internals.untraced(with_callees=False)
        if self._has_fused:
            mark.family.fruitful.add(key)
        if torch_internals.was_traced(result):
            self._put_last(result, frame)
            return result
        self._untraced[code] = False
        if key is self.method:
            self._obstacles[code] = Findings(obstacle="Dynamo cannot trace it, as after a graph break in a loop")
            mark.findings[self._obstacles[code]] = None
        return torch_internals.untraced(with_callees=False)

    def _put_last(self, result: Any, frame: Any) -> None:
        """Makes a new graph yield to the earlier ones. Dynamo would try it first, even to recompute one of those."""
        checks, own = self._checks[frame.f_code], torch_internals.guards_of(result)
        checks[:] = [check for check in checks if not check(frame.f_locals)]  # Dynamo has dropped any that suits

        def suits_no_earlier_graph(variables: Any) -> bool:
            return not any(check(variables) for check in itertools.takewhile(lambda one: one is not own, checks))

        if checks:
            torch_internals.add_guard(result, suits_no_earlier_graph)
        checks.append(own)

    def _backend(self, module: GraphModule, _inputs: list[Any]) -> Callable[..., Any]:
        sizes = frozenset(size for param in _running.call.block.parameters() for size in param.shape)
        expressions = rewrite(module, RewriteOptions(widths=sizes))
        publish(expressions)
        fused = tuple(one.operator for one in expressions if one.reason is None)
        left_alone = [one for one in expressions if one.reason is not None]
        if found := torch_internals.break_after(module):
            is_a_hook = "disable" in _first_line(found.reason)
            reason = "it calls a hook, or code that Dynamo must not trace" if is_a_hook else _first_line(found.reason)
            left_alone.append(Expression("a graph break", found.place, reason))
        # Dynamo names the rest of a function after a graph break "torch_dynamo_resume_in_NAME_at_LINE".
        ends_the_call = found is None and self._function.__name__ in self._code.co_name
        is_the_whole_call = found is None and self._code is self._function.__code__
        sites.route_through_sites(module, ends_the_call and self._is_checkpointed_whole)
        findings, run_graph = Findings(fused, tuple(left_alone)), runnable(module, sites.is_in_our_checkpoint)
        self._has_fused = bool(fused)

        def run(*inputs: Any) -> Any:
            call, checkpoint = _running.call, checkpointing.running.now
            call.mark.findings[findings] = None
            if is_the_whole_call and self._is_checkpointed_whole and isinstance(checkpoint, checkpointing.Checkpoint):
                checkpoint.replay_as(run_graph, inputs)
            return run_graph(*inputs)

        return run
