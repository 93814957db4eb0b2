"""Makes Triton-Ascend compile with no chip and no CANN, so that a kernel's "binary" is its last HIVM.

Its stages differ from release to release, so they all run as they are, through `triton.compile`. Only two things are
replaced, which every release has: the class that asks CANN for the chip's name, and the call of bishengir-compile.
"""

import contextlib
import functools
import hashlib
import os
import subprocess
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from fused_ops_autotune.compilers import bishengir
from fused_ops_autotune.compilers.jobs import Job, MissingCompiler, use_stand_in_driver

from fused_ops.backends.ascend import has_triton_ascend, is_950
from fused_ops.backends.base import Target

_run_process = subprocess.run


class Lowered(NamedTuple):
    ttir: str
    linalg: str
    hivm: str


def require(target: Target) -> str:
    """Returns the compiler's version."""
    if not has_triton_ascend():
        raise MissingCompiler(f"{target.arch} needs Triton-Ascend. Run, {bishengir.INSTALL}")
    release = bishengir.release(bishengir.compiler_path())
    if is_950(target) and release in ("1.0.0", "1.1.0"):
        raise MissingCompiler(f"{target.arch} needs a newer ascendnpu-ir than {release}. Run, {bishengir.INSTALL}")
    return f"ascendnpu-ir {release}"


@functools.cache
def _help_of(compiler: Path) -> subprocess.CompletedProcess[str]:
    return _run_process([compiler, "--help"], capture_output=True, text=True)


def _run_to_hivm(compiler: Path, command: Sequence[str], **options: Any) -> subprocess.CompletedProcess[Any]:
    """Takes the place of `subprocess.run`."""
    if Path(command[0]).name != bishengir.NAME:
        return _run_process(command, **options)
    if list(command[1:]) == ["--help"]:  # which Triton-Ascend reads several times for each kernel
        return _help_of(compiler)
    if "-o" not in command:
        return _run_process([compiler, *command[1:]], **options)
    with mock.patch.object(subprocess, "run", _run_process):
        hivm = bishengir.final_hivm(compiler, command[1:])
    for ending in (".o", "_reloc.o"):  # the compiler's help decides which of them is read
        Path(command[command.index("-o") + 1] + ending).write_text(hivm)
    return subprocess.CompletedProcess(command, 0, b"", b"")


def _cache_for(compiler: Path) -> Path:
    """A real launch must never find these binaries, and Triton's cache does not tell one compiler from another."""
    identity = f"{compiler} {compiler.stat().st_mtime_ns} {Path(bishengir.__file__).read_text()}"
    home = Path(os.environ.get("TRITON_HOME") or Path.home(), ".triton")
    return home / "hivm" / hashlib.sha256(identity.encode()).hexdigest()[:16]


@contextlib.contextmanager
def stopping_at_hivm(arch: str) -> Iterator[None]:
    """Triton keeps what it compiles here in memory too, so no real launch may follow in this process."""
    compiler = bishengir.compiler_path()
    chip = types.SimpleNamespace(get_arch=lambda: arch)
    environment = {
        "PATH": f"{compiler.parent}{os.pathsep}{os.environ['PATH']}",
        "TRITON_CACHE_DIR": str(_cache_for(compiler)),
    }
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    # Triton 3.2 loads a backend's module under a private name, so that an import would give another copy.
    backend_names = make_backend(GPUTarget("npu", arch, 0)).add_stages.__globals__
    with (
        mock.patch.dict(backend_names, NPUUtils=lambda: chip),
        mock.patch.object(subprocess, "run", functools.partial(_run_to_hivm, compiler)),
        mock.patch.dict(os.environ, environment),
    ):
        yield


def _text(stage: str | bytes) -> str:
    return stage.decode() if isinstance(stage, bytes) else stage


def lower(job: Job) -> Lowered:
    arch = job.target.arch
    use_stand_in_driver("npu", arch, 0, device=f"{arch} {bishengir.compiler_path()}")
    with stopping_at_hivm(arch):
        stages = job.compile().asm
    return Lowered(ttir=_text(stages["ttir"]), linalg=_text(stages["ttadapter"]), hivm=_text(stages["npubin"]))
