"""NVIDIA and AMD: compile to a binary, then read the assembly."""

import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from fused_ops_autotune.compilers.jobs import Job, MissingCompiler, Outcome, use_stand_in_driver

from fused_ops.backends.ascend import has_triton_ascend
from fused_ops.backends.gpu import GPU, is_amd, warp_size
from fused_ops.backends.targets import Target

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
    """The compiler's version."""
    if importlib.util.find_spec("triton") is None or has_triton_ascend():
        raise MissingCompiler(
            f"{target.arch} needs Triton, in an environment without triton-ascend: pip install triton"
        )
    import triton

    return f"Triton {triton.__version__}"


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    if found is None:
        raise RuntimeError(f"the compiler's output has no {pattern}")
    return int(found[1])


def _nvidia_usage(cubin: bytes) -> tuple[int, int]:
    """Registers, and bytes spilled."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    return _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)


def inspect(job: Job, compiled: Any) -> Outcome:
    target = job.target
    if is_amd(target):
        code, patterns = compiled.asm["amdgcn"], _AMD
        registers, spilled = _number(r"\.vgpr_count:\s+(\d+)", code), 4 * _number(r"\.vgpr_spill_count:\s+(\d+)", code)
    else:
        code, patterns = compiled.asm["ptx"], _NVIDIA
        registers, spilled = _nvidia_usage(compiled.asm["cubin"])
    loads, stores, float64, atomics = (len(re.findall(pattern, code)) for pattern in patterns)
    threads, shared = compiled.metadata.num_warps * warp_size(target), compiled.metadata.shared
    figures = {"registers": registers, "threads": threads, "shared_bytes": shared, "spilled_bytes": spilled}
    outcome = Outcome(figures=figures | {"vector_loads": loads, "vector_stores": stores, "binary": compiled.hash})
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
    return outcome


def compile_job(job: Job) -> Outcome:
    if is_amd(job.target):
        use_stand_in_driver("hip", job.target.arch, warp_size(job.target))
    else:
        use_stand_in_driver("cuda", int(job.target.arch.removeprefix("sm_")), 32)
    # Not `warmup`, which would treat every pointer as aligned.
    return inspect(job, job.function.load().run(*job.stand_ins(), **job.keywords(), grid=(1,), warmup=True))
