"""Finds the transformer blocks of any model, so that a report can name those that `patch` does not know."""

import re

from torch import nn

_ATTENTION = re.compile(r"(Attention|Attn)(\dD)?$")
_BLOCK = re.compile(r"(Transformer|DiT)\w*(Block|Layer)$")
_STACKS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def _is_attention(module: nn.Module) -> bool:
    return _ATTENTION.search(type(module).__name__) is not None


def _holds_attention(module: nn.Module) -> bool:
    return not _is_attention(module) and any(_is_attention(inner) for inner in module.modules())


def transformer_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the innermost modules that are named as blocks, or that sit in a stack and hold attention."""
    stacked = {child for stack in model.modules() if isinstance(stack, _STACKS) for child in stack.children()}

    def is_block(module: nn.Module) -> bool:
        if _BLOCK.search(type(module).__name__):
            return True
        return module in stacked and not isinstance(module, _STACKS) and _holds_attention(module)

    return {
        name: module
        for name, module in model.named_modules()
        if is_block(module) and not any(is_block(inner) for inner in module.modules() if inner is not module)
    }
