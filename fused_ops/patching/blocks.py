"""Finds the modules of any model that are worth tracing."""

import inspect
import re
from collections.abc import Iterator

from torch import nn

_ATTENTION = re.compile(r"Attention|Attn(\dD)?$")
_BLOCK = re.compile(r"(Transformer|DiT)\w*(Block|Layer)$")
_STACKS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_TIME = re.compile(r"t|times?|time_?steps?|timestep_\w+|sigmas?|noise_(level|labels)")
_PROJECTION = re.compile(r"(^|_)qkv|^(to_q|q_proj|wq)$")


def _is_attention(module: nn.Module) -> bool:
    name = type(module).__name__
    return _ATTENTION.search(name) is not None and not name.endswith(("Block", "Layer"))


def _holds_attention(module: nn.Module) -> bool:
    """A block has an attention module, or does attention itself beside its other layers."""
    if _is_attention(module):
        return False
    has_projections = any(_PROJECTION.search(name) for name, _ in module.named_children())
    return has_projections or type(module).__name__.endswith("StreamBlock") or any(map(_is_attention, module.modules()))


def transformer_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the innermost modules that are named as blocks, or that sit in a stack and hold attention."""
    stacked = {child for stack in model.modules() if isinstance(stack, _STACKS) for child in stack.children()}

    def is_block(module: nn.Module) -> bool:
        if _BLOCK.search(type(module).__name__):
            return True
        return module in stacked and not isinstance(module, _STACKS) and _holds_attention(module)

    found = {module for module in model.modules() if is_block(module)}
    return {
        name: module
        for name, module in model.named_modules()
        if module in found and not any(inner in found for inner in module.modules() if inner is not module)
    }


def _is_adaptive(module: nn.Module) -> bool:
    """Returns whether it is named as an adaptive norm, or has just a bare norm and the layers that modulate it."""
    norms = [child for child in module.children() if type(child).__name__.endswith("Norm")]
    if len(norms) != 1 or isinstance(module, _STACKS):
        return False
    has_convolutions = any(param.dim() > 2 for param in module.parameters())
    return type(module).__name__.startswith("Ada") or not (list(norms[0].parameters()) or has_convolutions)


def _others(name: str, module: nn.Module, blocks: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Yields the modules beside the blocks that modulate a norm, as a model's last layer does."""
    if module in blocks:
        return
    if _is_adaptive(module) and blocks.isdisjoint(module.modules()):
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from _others(joined(name, child_name), child, blocks)


def _as_one(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if not type(module).__module__.startswith(("torch.nn.", "torch.distributed.", "torch._dynamo.")):
        yield name, module
        return
    for child_name, child in module.named_children():  # of a container or a wrapper
        yield from _as_one(joined(name, child_name), child)


def modules_to_trace(model: nn.Module, blocks: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Returns the blocks and the adaptive norms beside them. A model with no blocks is traced as one."""
    return blocks | dict(_others("", model, set(blocks.values()))) if blocks else dict(_as_one("", model))


def joined(*names: str) -> str:
    return ".".join(name for name in names if name)


def takes_a_time(kind: type[nn.Module]) -> bool:
    """Returns whether its `forward` is told the noise level, which a text encoder's and an autoencoder's are not."""
    forward = getattr(kind, "forward", None)  # a scripted module's class has none
    code = getattr(forward and inspect.unwrap(forward), "__code__", None)
    return code is not None and any(map(_TIME.fullmatch, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]))


def is_a_denoiser(model: nn.Module) -> bool:
    """A wrapper that holds a denoiser and a text encoder has no stack of its own."""
    stacks = [child for child in model.children() if isinstance(child, _STACKS)]
    return takes_a_time(type(model)) and any(map(transformer_blocks, stacks))
