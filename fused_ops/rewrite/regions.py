"""The subgraphs in which Dynamo keeps checkpointed code and repeated regions."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from fused_ops import torch_internals
from fused_ops.rewrite.effects import CHECKPOINTS, Effects
from fused_ops.rewrite.nodes import example, is_tensor

_REPEATS = ("invoke_subgraph",)
# Any other subgraph has rules of its own, as an attention mask's or a custom backward's does, and is not rewritten.
_ORDINARY_CODE = (*CHECKPOINTS, *_REPEATS)


def _calls(module: GraphModule, names: tuple[str, ...]) -> Iterator[tuple[Node, GraphModule]]:
    """Returns each call of one of those higher-order operators, with its body."""
    for node in module.graph.nodes:
        if isinstance(node.target, torch_internals.HigherOrderOp) and node.target.name() in names:
            yield node, getattr(module, node.args[0].target)


def regions_of(module: GraphModule) -> list[GraphModule]:
    """Returns the module and its regions, each once."""
    nested = [region for _, body in _calls(module, _ORDINARY_CODE) for region in regions_of(body)]
    return list(dict.fromkeys([module, *nested]))


def _updated_buffers(body: GraphModule) -> tuple[int, ...]:
    """Returns the positions of the inputs that need no gradient and that the body may write to."""
    effects = Effects(body.graph)
    return tuple(
        position
        for position, node in enumerate(body.graph.find_nodes(op="placeholder"))
        if is_tensor(node) and not example(node).requires_grad and effects.writes_after(node, [node])
    )


def _checkpointing(buffers: tuple[int, ...], is_checkpointed: Callable[[], bool]) -> Callable[..., object]:
    """Dynamo makes an input of all that the body reads. A checkpoint refuses one that changes, so those stay out."""

    def run_checkpointed(body: GraphModule, *inputs: object, **options: Any) -> object:
        if is_checkpointed():
            return body(*inputs)
        kept_out = {position: inputs[position] for position in buffers}

        def run(*passed: object) -> object:
            return body(*[kept_out.get(position, value) for position, value in enumerate(passed)])

        if context := torch_internals.checkpoint_context_of(body):
            options["context_fn"] = context
        options["use_reentrant"] = False  # as under any other backend
        passed = [None if position in kept_out else value for position, value in enumerate(inputs)]
        return checkpoint(run, *passed, **options)

    return run_checkpointed


def _run_repeated(body: GraphModule, _identifier: str, *inputs: object) -> object:
    if len(inputs) == 1 and isinstance(inputs[0], tuple):  # torch 2.7 packs them
        return body(*inputs[0])
    return body(*inputs)


def _call_regions_directly(module: GraphModule, is_checkpointed: Callable[[], bool]) -> None:
    """It serves a graph that runs as it is. Dynamo's operators only mark the regions for a compiler.

    Left in place, the checkpoint saves every activation on torch 2.7, and on later releases it recomputes dropout with
    other random numbers, which makes the gradients wrong. A repeated region would fail in backward.
    """
    for region in module.modules():
        if isinstance(region, GraphModule):
            for node, body in _calls(region, CHECKPOINTS):
                node.target = _checkpointing(_updated_buffers(body), is_checkpointed)
            for node, _ in _calls(region, _REPEATS):
                node.target = _run_repeated
            region.recompile()


def runnable(module: GraphModule, is_checkpointed: Callable[[], bool] = lambda: False) -> Callable[..., Any]:
    """Returns a function that runs the graph call by call. While it `is_checkpointed` whole, its regions are not."""
    nodes = [node for region in regions_of(module) for node in region.graph.nodes]
    _call_regions_directly(module, is_checkpointed)
    _ = module.code  # until this is read, `forward` is a stub that takes a detour on every call
    if not any(getattr(node.target, "__name__", "") in torch_internals.MODE_SWITCHES for node in nodes):
        return module.forward

    def run(*inputs: object) -> Any:
        # The graph has the two ends of each `with`, but would not leave one after an error, such as a lack of memory.
        with torch_internals.restoring_modes_after_an_error():
            return module.forward(*inputs)

    return run
