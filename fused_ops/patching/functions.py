"""`patch` and `unpatch`."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from fused_ops.errors import ArgumentError
from fused_ops.patching import switch
from fused_ops.patching.blocks import is_a_denoiser, joined, modules_to_trace, transformer_blocks
from fused_ops.patching.budget import Budget, bytes_in
from fused_ops.patching.marks import MARK, Family, Mark
from fused_ops.patching.old_pickles import is_old_forward
from fused_ops.patching.paths import FORMER_MARKS
from fused_ops.patching.report import PatchReport

_DENOISER_WORDS = ("transformer", "unet", "controlnet")


def _models(target: Any) -> dict[str, Module]:
    """Returns the model, under no name, or a pipeline's models."""
    if isinstance(target, Module):
        return {"": target}
    components = None if isinstance(target, type) else getattr(target, "components", None)
    if not isinstance(components, Mapping):
        raise ArgumentError(
            f"model is of type {type(target).__name__}; expected a pipeline, or a module such as pipeline.transformer"
        )
    return {name: component for name, component in components.items() if isinstance(component, Module)}


def _drop_spare_forward(module: Module) -> None:
    """A removed hook leaves the class's forward bound on the instance, where it would hide a new switch."""
    own: Any = module.__dict__.get("forward")
    of_class: Any = getattr(type(module), "forward", None)  # a scripted module's class has none
    is_bound = getattr(own, "__self__", None) is module
    if is_old_forward(own) or (is_bound and own.__func__ in (of_class, switch.ORIGINALS.get(of_class))):
        del module.__dict__["forward"]


def _marked(module: Module, family: Family) -> Mark:
    mark = module.__dict__.get(MARK)
    if not isinstance(mark, Mark):
        # A hook that comes after the mark calls the switch. An earlier one may hold the class's own forward.
        is_hooked = "forward" in module.__dict__
        mark = module.__dict__[MARK] = Mark(type(module), family)
        if former := FORMER_MARKS.pop(module, None):
            mark.logs = former.logs
        mark.obstacle = "its forward is hooked; patch before enabling offloading or caching" if is_hooked else None
    if "forward" not in module.__dict__:
        mark.obstacle = None
    if not switch.install(type(module)):
        mark.obstacle = "its forward is torch's own, or no Python function"
    inner = [one for one in module.modules() if one is not module and switch.checkpointed_methods(type(one))]
    mark.inner_kinds = tuple(dict.fromkeys(map(type, inner)))
    for one in inner:
        switch.install(type(one))
        one.__dict__[MARK] = mark
    return mark


def patch(model: Any, *, checkpoint_budget: float | str | None = None) -> PatchReport:
    """Puts the memory-bound work of a model's blocks, or of a pipeline's, on the fused kernels.

    Each class of block is traced when it first runs. Other instances run as before. Each module keeps its class, its
    parameters and its `state_dict` keys.

    Args:
        model: A module, or a pipeline, whose denoising models are then patched.
        checkpoint_budget: Checkpoint each block, in place of any checkpointing that the model does, and spend up to
            this much on keeping the results that cost most to compute again. It is a number of bytes, a size such as
            `"6GiB"`, or infinity. None leaves checkpointing as it is.

    Returns:
        A report that fills as the blocks run. If nothing is fused in a model's first forward, a warning says why.

    Raises:
        ArgumentError: `model` is neither a module nor a pipeline, or the budget is no size.
    """
    nbytes = None if checkpoint_budget is None else bytes_in(checkpoint_budget)
    blocks: list[str] = []
    marks: dict[str, Mark] = {}
    for prefix, component in _models(model).items():
        if not prefix or any(word in prefix for word in _DENOISER_WORDS) or is_a_denoiser(component):
            for module in component.modules():
                _drop_spare_forward(module)
            found, family = transformer_blocks(component), Family(type(component).__name__)
            blocks += [joined(prefix, name) for name in found]
            budget = None if nbytes is None else Budget(nbytes)
            for name, module in modules_to_trace(component, found).items():
                mark = marks[joined(prefix, name)] = _marked(module, family)
                mark.is_a_block, mark.family.budget = name in found or not found, budget or mark.family.budget
    report = PatchReport(blocks, marks)
    if not report.patched:
        reasons = "".join(f": {reason}" for reason in list(report.skipped.values())[:1])
        warnings.warn(f"fused_ops.patch found nothing to patch in {type(model).__name__}{reasons}", stacklevel=2)
    return report


def unpatch(model: Any) -> None:
    """Undoes `patch`. Copies that were made in between stay patched.

    Args:
        model: A module or a pipeline. It need not be patched.

    Raises:
        ArgumentError: `model` is neither a module nor a pipeline.
    """
    for component in _models(model).values():
        for module in component.modules():
            if isinstance(mark := module.__dict__.pop(MARK, None), Mark):
                FORMER_MARKS[module] = mark
                for log in mark.logs.values():
                    log.note_the_end()
