"""`fused-ops info`: versions, devices, backends and tuned tables."""

import os

import torch
from fused_ops_autotune import ascend_stack, machine
from fused_ops_autotune.terminal import say

import fused_ops
from fused_ops import backends
from fused_ops.runtime import lookup, scope, tuned_tables


def print_info() -> None:
    devices = [torch.device("cpu")]
    if accelerator := backends.accelerator():
        devices += [torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count())]
    tables, advice = {}, {}
    for where in devices:
        try:
            choice = backends.choose(where, machine.requested_backend())
        except (fused_ops.ArgumentError, RuntimeError) as error:
            say(f"{where} ({machine.device_name(where)}) has no backend:\n  {error}")
            continue
        say(f"{where} ({machine.device_name(where)}) uses the {choice.backend.name} backend:\n  {choice.reason}")
        if choice.backend.has_kernels:
            context = scope.context_for(where)
            for source, (path, target) in lookup.tables_for(context).items():
                entries = len(tuned_tables.load(path, target))
                tables[path] = f"{source}, " + (f"{entries} usable entries" if os.path.exists(path) else "absent")
                if outdated := len(tuned_tables.outdated(path, target)):
                    advice[path] = (
                        f"{outdated} entries of {path} were tuned with other kernels or another Triton. "
                        "They are used, but tuning again may help: run `fused-ops tune`."
                    )
    if tables:
        say("\nTuned tables, in look-up order")
    for path, state in tables.items():
        say(f"{state}: {path}")
    for line in advice.values():
        say(line)
    say("\nInstalled: " + ", ".join(f"{package} {version}" for package, version in machine.installed().items()))
    for fault in ascend_stack.faults():
        say(f"Known not to work: {fault} docs/ascend.md has the versions that go together.")
