"""`fused-ops info`: versions, devices, backends and tuned tables."""

import os

import torch
from fused_ops_autotune import machine
from fused_ops_autotune.terminal import print_table, say

import fused_ops
from fused_ops import backends
from fused_ops.runtime import lookup, scope, tuned_tables


def print_info() -> None:
    print_table("Versions", ["package", "version"], machine.versions().items())
    devices = [torch.device("cpu")]
    if accelerator := backends.accelerator():
        devices += [torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count())]
    rows, tables, advice = [], {}, {}
    for where in devices:
        try:
            choice = backends.choose(where, machine.requested_backend())
        except (fused_ops.ArgumentError, RuntimeError) as error:
            rows.append((where, machine.device_name(where), "none", str(error)))
            continue
        rows.append((where, machine.device_name(where), choice.backend.name, choice.reason))
        if choice.backend.has_kernels:
            site = scope.site_for(where)
            for source, (path, target) in lookup.tables_for(site).items():
                entries = len(tuned_tables.load(path, target))
                tables[path] = (source, path, f"{entries} usable entries" if os.path.exists(path) else "absent")
                if outdated := len(tuned_tables.outdated(path, target)):
                    advice[path] = (
                        f"{outdated} entries of {path} were tuned with other kernels or another Triton. "
                        "They are used, but tuning again may help: run `fused-ops tune`."
                    )
    print_table("Devices", ["device", "name", "backend", "why"], rows)
    print_table("Tuned tables, in look-up order", ["source", "file", "state"], tables.values())
    for line in advice.values():
        say(line)
