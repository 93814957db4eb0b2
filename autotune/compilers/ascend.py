"""Compiles a job for an Ascend with no chip and no CANN, as far as its last HIVM, and inspects that code.

Triton-Ascend's stages differ between releases, so they all run as they are, through `triton.compile`. Three things are
replaced: the class that asks CANN about the chip, the call of bishengir-compile, and if CANN is absent, its version.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from fused_ops_autotune.compilers import bishengir, hivm, mlir
from fused_ops_autotune.compilers.jobs import Job, MissingCompiler, Outcome, use_stand_in_driver

from fused_ops.backends.ascend import ASCEND, has_triton_ascend, is_950
from fused_ops.backends.base import Target

_run_process = subprocess.run
_Definitions = dict[str, tuple[str, list[str], str]]  # value -> operation, operands, the rest of its line
_RESHAPES = ("tt.broadcast", "tt.expand_dims")
_ASSUMED_CANN = "9.3.0"  # the one that Triton-Ascend 3.6 recommends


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


@dataclasses.dataclass
class _AbsentChip:
    """Answers what Triton-Ascend's compiler asks of its class NPUUtils."""

    target: Target

    def get_arch(self) -> str:
        return self.target.arch

    def get_aivector_core_num(self) -> int:
        return self.target.cores

    def get_aicore_num(self) -> int:
        return self.target.cores // 2  # each cube core has two vector cores

    def get_device_limit(self) -> tuple[bool, int, int]:
        is_limited = False
        return is_limited, self.get_aicore_num(), self.get_aivector_core_num()


@contextlib.contextmanager
def _cann_home() -> Iterator[str]:
    """Gives CANN's folder, or one that has only a version. Triton-Ascend 3.6 chooses the compiler's options by that."""
    if installed := os.environ.get("ASCEND_HOME_PATH"):
        yield installed
        return
    with tempfile.TemporaryDirectory() as home:
        record = Path(home, f"{platform.machine()}-linux", "ascend_toolkit_install.info")
        record.parent.mkdir()
        record.write_text(f"version={_ASSUMED_CANN}\n")
        yield home


@contextlib.contextmanager
def stopping_at_hivm(target: Target) -> Iterator[None]:
    """Triton keeps what it compiles here in memory too, so no real launch may follow in this process."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    compiler = bishengir.compiler_path()
    environment = {
        "PATH": f"{compiler.parent}{os.pathsep}{os.environ['PATH']}",
        "TRITON_CACHE_DIR": str(_cache_for(compiler)),
    }
    # Triton 3.2 loads a backend's module under a private name, so that an import would give another copy.
    backend_names = make_backend(GPUTarget("npu", target.arch, 0)).add_stages.__globals__
    with (
        _cann_home() as cann,
        mock.patch.dict(backend_names, NPUUtils=lambda: _AbsentChip(target)),
        mock.patch.object(subprocess, "run", functools.partial(_run_to_hivm, compiler)),
        mock.patch.dict(os.environ, environment, ASCEND_HOME_PATH=cann),
    ):
        yield


def _text(stage: str | bytes) -> str:
    return stage.decode() if isinstance(stage, bytes) else stage


def lower(job: Job) -> Lowered:
    arch = job.target.arch
    use_stand_in_driver("npu", arch, 0, device=f"{arch} {bishengir.compiler_path()}")
    with stopping_at_hivm(job.target):
        stages = job.compile().asm
    return Lowered(ttir=_text(stages["ttir"]), linalg=_text(stages["ttadapter"]), hivm=_text(stages["npubin"]))


def _definitions(ttir: str) -> _Definitions:
    """Names are reused between regions, so each definition is renamed, and uses refer to the latest."""
    definitions: _Definitions = {}
    latest: dict[str, str] = {}
    for number, line in enumerate(ttir.splitlines()):
        if found := re.match(r'\s*(?:(%\w+)(?::\d+)? = )?"?([a-z]+\.[\w.]+)"?(.*)', line):
            result, operation, rest = found.groups()
            definitions[f"@{number}"] = operation, [latest.get(name, name) for name in re.findall(r"%\w+", rest)], rest
            latest[result] = f"@{number}"
    return definitions


def _is_uniform(value: str, definitions: _Definitions) -> bool:
    operation, operands, _ = definitions.get(value, ("", [], ""))
    return operation in ("tt.splat", "arith.constant") or (
        operation in _RESHAPES and _is_uniform(operands[0], definitions)
    )


def _is_index(value: str, definitions: _Definitions) -> bool:
    """Returns whether the value is an arange plus a scalar."""
    operation, operands, _ = definitions.get(value, ("", [], ""))
    if operation == "arith.addi":
        return any(_is_index(a, definitions) and _is_uniform(b, definitions) for a, b in (operands, operands[::-1]))
    return operation == "tt.make_range" or (
        operation in (*_RESHAPES, "arith.extsi") and _is_index(operands[0], definitions)
    )


def _is_range_mask(value: str, definitions: _Definitions) -> bool:
    operation, operands, rest = definitions.get(value, ("", [], ""))
    if operation in (*_RESHAPES, "arith.andi"):
        return all(_is_range_mask(operand, definitions) for operand in operands)
    if operation == "arith.cmpi" and rest.split()[0] == "slt,":
        return _is_index(operands[0], definitions) and _is_uniform(operands[1], definitions)
    return operation == "arith.constant"


def hazards(ttir: str) -> list[str]:
    """Finds code that compiles without complaint and then computes something else."""
    definitions, found = _definitions(ttir), set()
    for name, (operation, operands, rest) in definitions.items():
        if operation == "arith.extf" and definitions.get(operands[0], ("",))[0] == "arith.truncf":
            found.add("casts down and up again, which ascendnpu-ir 1.0.0 deletes")
        if operation == "arith.truncf" and re.search(r": f32 to bf16", rest):
            found.add("casts a scalar to bfloat16, whose ties ascendnpu-ir 1.0.0 rounds away from zero")
        if (
            operation == "arith.shrui"
            and "tensor" in rest
            and any(name in used and user != "arith.andi" for user, used, _ in definitions.values())
        ):
            found.add("has an unsigned shift with no mask after it, which becomes a signed one")
        if operation in ("arith.divsi", "arith.divui") and "tensor<" in rest:
            found.add("divides integer vectors, which goes through float32")
        masks = operands[1:2] if operation == "tt.load" else operands[2:3] if operation == "tt.store" else []
        if masks and not _is_range_mask(masks[0], definitions):
            found.add("has a mask that is not a simple range, which does not guard memory")
    return sorted(found)


def compile_job(job: Job) -> Outcome:
    lowered = lower(job)
    kernel = hivm.Kernel(mlir.parse_kernel(lowered.hivm))
    used, doubled = kernel.buffer_bytes(), kernel.is_double_buffered()
    outcome = Outcome(hazards(lowered.ttir), figures={"buffer_bytes": used, "double_buffered": doubled})
    if job.read_bytes and not is_950(job.target):  # whose vector code has other instructions
        outcome.main_loops = kernel.main_loops()
    if used > ASCEND.buffer_bytes(job.target):
        outcome.errors.append(f"needs {used} bytes of the unified buffer")
    if job.read_bytes and dict(job.options)["multibuffer"] and not doubled:
        outcome.slowdowns.append("lost its double buffering")
    # The adapter marks the loops that it makes itself, out of gathers.
    if kernel.has_scalar_loop() or "ExtractedLoadOrStore" in lowered.linalg:
        outcome.slowdowns.append("handles tensor data in a scalar loop")
    return outcome
