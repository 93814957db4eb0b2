"""Runs one compiler's shares of the audit, in one process. The Makefile sets that compiler up.

The targets of a vendor each take a different share, so between them they see every launch once, or with `--every N`
every Nth. The shares move on with each turn.
"""

import argparse
import sys
from typing import NamedTuple

GPUS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942")
CPUS = ("cpu-avx512-bf16", "cpu-avx512", "cpu-avx2", "cpu-x86_64", "cpu-aarch64")
NPUS = ("Ascend910B2", "Ascend910B4", "Ascend910_9382")
C_COMPILERS = ("gcc", "clang")
TRITON_ASCEND = "triton-ascend"  # 3.6, with its own compiler
# Behind Triton-Ascend 3.2.0. Only the last compiles for the 950.
NPU_IRS = ("npu-ir-1.0.0", "npu-ir-1.1.0", "npu-ir-1.2.0")
# sm_90 gets the Triton of a plain install, and sm_120 the oldest that has a direct launch.
OTHER_TRITONS = {"sm_90": "newest-triton", "sm_120": "old-triton"}
COMPILERS = ("triton", *OTHER_TRITONS.values(), *C_COMPILERS, TRITON_ASCEND, *NPU_IRS)


class Share(NamedTuple):
    compiler: str
    target: str
    part: str  # as `fused-ops audit --part` takes it


def _dealt(targets: tuple[str, ...], compilers: tuple[str, ...], parts: int, turn: int) -> list[Share]:
    """Compilers change places after a whole round of the parts. At the same pace, each would always meet the same."""
    return [
        Share(compilers[(place + turn // parts) % len(compilers)], target, f"{(place + turn) % parts + 1}/{parts}")
        for place, target in enumerate(targets)
    ]


def _ascend_shares(turn: int, every: int) -> list[Share]:
    """The older compilers all have the same share, since the Makefile runs only the one whose turn it is."""
    shares = [
        *_dealt(("Ascend950PR",), (TRITON_ASCEND,), 12 * every, turn),
        *_dealt(("Ascend950PR",), NPU_IRS[-1:], 12 * every, turn),
    ]
    for older in NPU_IRS:
        shares += _dealt(NPUS, (TRITON_ASCEND, TRITON_ASCEND, older), len(NPUS) * every, turn)
    return list(dict.fromkeys(shares))


def shares_of_a_turn(turn: int, every: int) -> list[Share]:
    gpus = _dealt(GPUS, ("triton",), len(GPUS) * every, turn)
    return [
        *(share._replace(compiler=OTHER_TRITONS.get(share.target, share.compiler)) for share in gpus),
        *_dealt(CPUS, C_COMPILERS, len(CPUS) * every, turn),
        *_ascend_shares(turn, every),
    ]


def full_shares() -> list[Share]:
    """Returns every launch for every target, with each of its compilers."""
    pairs = [
        *(("triton", target) for target in GPUS),
        *((compiler, target) for target, compiler in OTHER_TRITONS.items()),
        *((compiler, target) for compiler in C_COMPILERS for target in CPUS),
        *((compiler, target) for compiler in (TRITON_ASCEND, *NPU_IRS) for target in NPUS),
        *((compiler, "Ascend950PR") for compiler in (TRITON_ASCEND, NPU_IRS[-1])),
    ]
    return [Share(compiler, target, "1/1") for compiler, target in pairs]


def main() -> int:
    from fused_ops_autotune.auditing import audit_with
    from fused_ops_autotune.chips import chip
    from fused_ops_autotune.compilers.pool import Pool

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("compiler", choices=COMPILERS)
    parser.add_argument("--turn", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, metavar="N")
    parser.add_argument("--full", action="store_true", help="give every target every launch")
    options = parser.parse_args()
    shares = full_shares() if options.full else shares_of_a_turn(options.turn, options.every)
    passed = []
    with Pool() as compilers:
        for compiler, target, part in shares:
            if compiler == options.compiler:
                print(f"With {compiler}: fused-ops audit --target {target} --part {part}", flush=True)
                passed.append(audit_with(compilers, chip(target), part=part))
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
