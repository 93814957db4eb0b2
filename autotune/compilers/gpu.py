"""NVIDIA and AMD: compile to a binary, then read the assembly."""

import importlib.util
import re
from typing import Any, NamedTuple

from fused_ops_autotune.compilers import sass
from fused_ops_autotune.compilers.jobs import Job, MissingCompiler, Outcome, use_stand_in_driver

from fused_ops.backends.ascend import has_triton_ascend
from fused_ops.backends.base import Target
from fused_ops.backends.gpu import GPU, REGISTERS_PER_CORE, is_amd, warp_size
from fused_ops.sizes import ceil_div


class _Core(NamedTuple):
    """Gives the most that one of NVIDIA's cores can hold."""

    shared_kib: int
    threads: int
    programs: int


_CORES = {
    "sm_80": _Core(164, 2048, 32),
    "sm_86": _Core(100, 1536, 16),
    "sm_89": _Core(100, 1536, 24),
    "sm_90": _Core(228, 2048, 32),
    "sm_100": _Core(228, 2048, 32),
    "sm_120": _Core(100, 1536, 24),
}

# What to look for: 128-bit loads, 128-bit stores, float64, floating-point atomics
_NVIDIA = (
    r"\bld\.global[\w.:]*\.(?:v4\.[bf]32|v2\.b64)|cp\.async\.\w+\.shared\.global.*0x10\b",
    r"\bst\.global[\w.:]*\.(?:v4\.[bf]32|v2\.b64)",
    r"\.f64\b",
    r"\b(?:atom|red)\.[\w.:]*\.b?f(?:16|32|64)",
)
_AMD = (
    r"\b(?:global|buffer|flat)_load_dwordx4",
    r"\b(?:global|buffer|flat)_store_dwordx4",
    r"\bv_\w+_f64",
    r"_atomic_\w*(?:f(?:16|32|64)|cmpswap)",
)


def require(target: Target) -> str:
    """Returns the compiler's version, or raises MissingCompiler."""
    if importlib.util.find_spec("triton") is None or has_triton_ascend():
        raise MissingCompiler(
            f"{target.arch} needs Triton, in an environment without triton-ascend: pip install triton"
        )
    if not is_amd(target) and sass.find_cuobjdump() is None:
        raise MissingCompiler(f"reading the code for {target.arch} needs cuobjdump, which is in NVIDIA's CUDA toolkit")
    import triton

    return f"Triton {triton.__version__}"


def _resident_programs(registers: int, threads: int, shared: int, target: Target) -> int:
    """Returns how many programs one of NVIDIA's cores can hold at once."""
    # Each quarter of a core has its own registers, and gives them to whole warps, in eights.
    warps = 4 * (REGISTERS_PER_CORE // 4 // (32 * 8 * ceil_div(registers, 8)))
    core = _CORES.get(target.arch, _CORES["sm_86"])
    by_shared_memory = core.shared_kib * 1024 // (shared + 1024)  # the driver takes 1 KiB of each
    return min(warps * 32 // threads, by_shared_memory, core.threads // threads, core.programs)


def _main_loop_figures(job: Job, code: sass.Code, threads: int) -> dict[str, int]:
    loop = sass.main_loop(code, job.read_bytes // threads)
    return {
        "loop_instructions": len(loop),
        "barriers": sass.barriers(loop),
        "narrowest_load": min((load.width for load in sass.loads(loop)), default=0),
    }


def inspect(job: Job, compiled: Any) -> Outcome:
    target = job.target
    threads, shared = compiled.metadata.num_warps * warp_size(target), compiled.metadata.shared
    figures = {"threads": threads, "shared_bytes": shared, "binary": compiled.hash}
    if is_amd(target):
        code, patterns = compiled.asm["amdgcn"], _AMD
        registers = sass.number(r"\.vgpr_count:\s+(\d+)", code)
        spilled = 4 * sass.number(r"\.vgpr_spill_count:\s+(\d+)", code)
    else:
        code, patterns = compiled.asm["ptx"], _NVIDIA
        binary = sass.read(compiled.asm["cubin"])
        registers, spilled = binary.registers, binary.spilled_bytes
        figures["programs_that_fit"] = _resident_programs(registers, threads, shared, target)
        if job.read_bytes:
            figures |= _main_loop_figures(job, binary.code, threads)
    loads, stores, float64, atomics = (len(re.findall(pattern, code)) for pattern in patterns)
    figures |= {"registers": registers, "spilled_bytes": spilled, "vector_loads": loads, "vector_stores": stores}
    outcome = Outcome(figures=figures)
    if shared > GPU.buffer_bytes(target):
        outcome.errors.append(f"needs {shared} bytes of shared memory")
    if atomics:
        outcome.errors.append("has floating-point atomics")
    if float64:
        outcome.errors.append("has float64 arithmetic")
    if spilled:
        outcome.slowdowns.append(f"spills {spilled} bytes")
    for kind, count, needed in (("loads", loads, job.read_bytes), ("stores", stores, job.written_bytes)):
        if 16 * count * threads < needed:
            outcome.slowdowns.append(f"has {kind} narrower than 128 bits on its main path")
    if 0 < figures.get("narrowest_load", 0) < 4:
        outcome.slowdowns.append(f"loads {figures['narrowest_load']} bytes at a time in its main loop")
    return outcome


def compile_job(job: Job) -> Outcome:
    if is_amd(job.target):
        use_stand_in_driver("hip", job.target.arch, warp_size(job.target))
    else:
        use_stand_in_driver("cuda", int(job.target.arch.removeprefix("sm_")), 32)
    return inspect(job, job.compile())
