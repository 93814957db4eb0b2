"""Rebuilds a shipped Ascend table, by fitting a tile for each workload.

    python -m fused_ops_autotune.tuning.shipped_tables TARGET [OLD_PYTHON BISHENGIR_BIN...]

A tile must pass the audit with this Triton-Ascend, and with that of OLD_PYTHON and each compiler named. An entry of its
kernel's current revision is kept as it is. The table is replaced only once every other entry has been found.
"""

import sys

from fused_ops_autotune.cases import workloads
from fused_ops_autotune.chips import chip
from fused_ops_autotune.compilers.old_ascend import OldStack
from fused_ops_autotune.terminal import say
from fused_ops_autotune.tuning import fitting

from fused_ops.runtime import tuned_tables


def main(name: str, old_python: str = "", *folders: str) -> None:
    target = chip(name)
    path = tuned_tables.path_in(tuned_tables.SHIPPED_DIR, target)
    wanted = fitting.wanted_by(workloads.select(whole_flux=True), target)
    current = wanted.keys() - tuned_tables.outdated(path, target)
    kept = {
        tuned_tables.key(entry): entry
        for entry in tuned_tables.load(path, target)
        if tuned_tables.key(entry) in current
    }
    missing, fitted = [one for key, one in wanted.items() if key not in kept], []
    with fitting.fitting(missing, target, [OldStack(old_python, folder) for folder in folders]) as futures:
        for one, future in zip(missing, futures, strict=True):
            try:
                fitted.append(fitting.entry_for(one, future.result()))
            except fitting.NothingFits as cause:
                raise SystemExit(f"{one.plan.kernel.name} on {one.cases[0]} {cause}") from None
    tuned_tables.write(path, target, [*kept.values(), *fitted])
    say(f"{len(kept)} entries kept and {len(fitted)} fitted, in {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
