"""Ascend: Triton-Ascend's real front end, then bishengir down to HIVM. Only CANN can go on to a binary."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
import types
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from fused_ops_autotune.compilers.jobs import Job, MissingCompiler, use_stand_in_driver

from fused_ops.backends.ascend import has_triton_ascend, is_950
from fused_ops.backends.targets import Target

_INSTALL = "in an environment without triton: pip install triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11"


class Lowered(NamedTuple):
    ttir: str
    linalg: str
    hivm: str
    log: str


def compiler_path() -> Path:
    """From BISHENGIR_BIN, the ascendnpu-ir package, or CANN."""
    folder, package = os.environ.get("BISHENGIR_BIN"), importlib.util.find_spec("ascendnpuir")
    if not folder and package and package.origin:
        folder = str(Path(package.origin).with_name("bin"))
    found = shutil.which("bishengir-compile", path=folder or None)
    if found is None:
        raise MissingCompiler(f"bishengir-compile is not in {folder or 'PATH'}. Run, {_INSTALL}")
    return Path(found).absolute()


@functools.cache
def _release(compiler: Path) -> str:
    banner = subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout
    found = re.search(r" (\d+\.\d+\.\d+)", banner)
    # The 1.0.0 wheel calls itself 0.1.0.
    return "unknown" if found is None else found[1].replace("0.1.0", "1.0.0")


def require(target: Target) -> str:
    """The compiler's version."""
    if not has_triton_ascend():
        raise MissingCompiler(f"{target.arch} needs Triton-Ascend. Run, {_INSTALL}")
    release = _release(compiler_path())
    if is_950(target) and release in ("1.0.0", "1.1.0"):
        raise MissingCompiler(f"{target.arch} needs a newer ascendnpu-ir than {release}. Run, {_INSTALL}")
    return f"ascendnpu-ir {release}"


class _Captured(Exception):
    """Carries what Triton-Ascend was about to compile out of it, since it must go no further."""


def _launch_flags(backend: Any, last_stage: Any, linalg: str, metadata: dict[str, Any]) -> list[str]:
    """What a real launch would pass to bishengir-compile, between its input and its output."""

    def capture(command: list[str], **_: Any) -> None:
        raise _Captured(command[2:-2])

    stand_ins = {
        "subprocess": types.SimpleNamespace(run=capture),
        "NPUUtils": lambda: types.SimpleNamespace(get_arch=lambda: backend.target.arch),
    }
    with mock.patch.dict(backend.add_stages.__globals__, stand_ins), mock.patch.dict(os.environ, _environment()):
        try:
            last_stage(linalg, metadata)
        except _Captured as captured:
            return captured.args[0]
    raise RuntimeError("Triton-Ascend did not call bishengir-compile")


def _environment() -> dict[str, str]:
    return os.environ | {"PATH": f"{compiler_path().parent}{os.pathsep}{os.environ['PATH']}"}


def _front_end(job: Job) -> tuple[str, str, list[str]]:
    """The TTIR, the linalg IR, and the next compiler's flags."""
    from triton._C.libtriton import ir
    from triton.compiler import make_backend

    def capture(source: Any, target: Any, options: Any) -> None:
        raise _Captured(source, target, options)

    use_stand_in_driver("npu", job.target.arch, 0)
    kernel = job.function.load()
    from triton.runtime import driver

    backend = make_backend(driver.active.get_current_target())
    kernel.create_binder(backend)
    kernel.compile = capture
    try:
        kernel[(1,)](*job.stand_ins(), **job.keywords())
    except _Captured as captured:
        source, target, given = captured.args
    options = backend.parse_options(given)
    context, stages = ir.context(), dict[str, Any]()
    ir.load_dialects(context)
    backend.add_stages(stages, options)
    module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    metadata = {"hash": "audit", "target": target, **vars(options)}
    module = stages["ttir"](module, metadata)
    try:
        ttir, linalg = str(module), stages["ttadapter"](module, metadata)
    except subprocess.CalledProcessError as error:
        raise RuntimeError(f"the linalg adapter failed: {error.stderr.decode()[:400]}") from None
    return ttir, linalg, _launch_flags(backend, stages["npubin"], linalg, metadata)


def lower(job: Job) -> Lowered:
    ttir, linalg, flags = _front_end(job)
    compiler = compiler_path()
    dumps = {
        "1.0.0": "--bishengir-print-ir-after=hivm-inject-sync",
        "1.1.0": "--mlir-print-ir-after=convert-hivm-to-std",
    }
    dump = dumps.get(_release(compiler), "--save-temps=stages")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(re.sub(r', mix_mode\s*=\s*"[^"]*"', "", linalg))
        command = [str(compiler), "kernel.mlir", *flags, dump, "-o", "kernel"]
        done = subprocess.run(command, cwd=folder, env=_environment(), capture_output=True, text=True, timeout=600)
        log, saved = done.stdout + done.stderr, Path(folder, "stages/module.hivm.opt.mlir")
        # The exit code tells little, since the last stage is missing. Success is that the HIVM exists.
        if saved.exists():
            return Lowered(ttir, linalg, saved.read_text(), log)
    printed = [dump for dump in log.split("// -----// IR Dump")[1:] if "hacc.entry" in dump]
    if printed and done.returncode == 0:
        return Lowered(ttir, linalg, printed[-1], log)
    causes = re.findall(r"ub overflow[^!\n]*", log) or re.findall(
        r"(?im)(?:error|assertion)(?!.*(?:hivmc|Failed to run|Executing)).*$", log
    )
    raise RuntimeError(f"bishengir-compile gave no HIVM: {(causes[0] if causes else log)[-400:]}")
