"""Patches each denoiser that the script makes, and reports on them when it ends."""

import atexit
import os
import sys
import weakref
from typing import Any

import torch
from fused_ops_autotune.running.settings import Settings
from torch import nn

import fused_ops
from fused_ops.patching import blocks, switch
from fused_ops.patching.report import PatchReport


class _Denoisers:
    """Notes each model that may be one while it is built. When any module is next called, the models are whole.

    Some trainers call a model's blocks and never the model. A hook on all modules sees that too, and it is there only
    while a model waits.
    """

    def __init__(self, checkpoint_budget: float | None) -> None:
        self._checkpoint_budget = checkpoint_budget
        self.reports: list[tuple[str, PatchReport]] = []
        self._waiting: dict[int, weakref.ref[nn.Module]] = {}
        self._hook: Any = None

    def note(self, model: nn.Module) -> None:
        if blocks.takes_a_time(type(model)):
            self._waiting[id(model)] = weakref.ref(model)
            self._hook = self._hook or nn.modules.module.register_module_forward_pre_hook(self._before_a_call)

    def note_a_child(self, parent: nn.Module, _name: str, child: nn.Module | None) -> None:
        self.note(parent)
        if child is not None and id(parent) in self._waiting:
            # Now, since a hook for offloading or caching keeps the forward that it finds.
            for block in blocks.transformer_blocks(child).values():
                switch.install(type(block))

    def _before_a_call(self, _module: nn.Module, _inputs: object) -> None:
        if torch.compiler.is_compiling() or self._hook is None:
            return
        self._hook.remove()
        waiting, self._waiting, self._hook = self._waiting, {}, None
        models = [model for reference in waiting.values() if (model := reference()) is not None]
        denoisers = list(filter(blocks.is_a_denoiser, models))
        inner = {id(module) for model in denoisers for module in model.modules() if module is not model}
        for model in denoisers:
            if id(model) not in inner:
                report = fused_ops.patch(model, checkpoint_budget=self._checkpoint_budget)
                self.reports.append((type(model).__name__, report))


def _note_copies(denoisers: _Denoisers) -> None:
    """A model that is copied or unpickled registers no children."""
    restore = nn.Module.__setstate__

    def restore_and_note(module: nn.Module, state: dict[str, Any]) -> None:
        restore(module, state)
        denoisers.note(module)

    nn.Module.__setstate__ = restore_and_note  # type: ignore[method-assign, assignment]


def replace_8_bit_optimizer(bitsandbytes: Any) -> None:
    if Settings.from_environment().replaces_optimizers:
        bitsandbytes.optim.AdamW8bit = fused_ops.optim.AdamW8bit


def _report(denoisers: _Denoisers, settings: Settings) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    texts = [f"{name}: {report}" for name, report in denoisers.reports if report.fused or report.skipped]
    if not texts and denoisers.reports:
        names = ", ".join(dict.fromkeys(name for name, _ in denoisers.reports))
        texts = [f'the blocks of {names} never ran, or ran under torch.compile, which needs backend="fused_ops".']
    elif not texts and os.getpid() == settings.first_process:
        texts = ["this process ran no denoiser: a module with a list of transformer blocks, and a timestep in forward."]
    for text in dict.fromkeys(texts):
        print(f"fused-ops run: {text}", file=sys.stderr)


def start() -> None:
    settings = Settings.from_environment()
    denoisers = _Denoisers(settings.checkpoint_budget)
    nn.modules.module.register_module_module_registration_hook(denoisers.note_a_child)
    _note_copies(denoisers)
    if settings.replaces_optimizers:
        vars(torch.optim)["AdamW"] = fused_ops.optim.AdamW
    atexit.register(_report, denoisers, settings)
