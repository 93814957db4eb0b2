"""Ascend's compiler, bishengir-compile, as far as HIVM. Only CANN can go on from there to a binary."""

import functools
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fused_ops_autotune.compilers.jobs import MissingCompiler

NAME = "bishengir-compile"
INSTALL = "in an environment of its own: pip install triton-ascend"
_DUMP_HEADING = "// -----// IR Dump"
_NO_CANN = re.compile(r"\[ERROR\] Cannot find (bisheng|hivmc\S*) under")
_TIMEOUT = 600  # seconds


def _folder_in(package: str, folder: str) -> Path | None:
    found = importlib.util.find_spec(package)
    if found is None or found.origin is None:
        return None
    path = Path(found.origin).parent / folder
    return path if path.is_dir() else None


def compiler_path() -> Path:
    """Looks in BISHENGIR_BIN, Triton-Ascend's own wheel, the ascendnpu-ir package and the PATH, in that order."""
    folder = (
        os.environ.get("BISHENGIR_BIN")
        or _folder_in("triton", "backends/ascend/bishengir/bin")
        or _folder_in("ascendnpuir", "bin")
    )
    found = shutil.which(NAME, path=folder)
    if found is None:
        raise MissingCompiler(f"{NAME} is not in {folder or 'PATH'}. Triton-Ascend 3.2 needs: pip install ascendnpu-ir")
    return Path(found).absolute()


def _environment_of(program: str | Path) -> dict[str, str]:
    """The compiler starts the programs that lie beside it."""
    return os.environ | {"PATH": f"{Path(program).parent}{os.pathsep}{os.environ['PATH']}"}


def _run(command: Sequence[str | Path], given: str = "") -> str:
    environment = _environment_of(command[0])
    done = subprocess.run(command, input=given, env=environment, capture_output=True, text=True, timeout=_TIMEOUT)
    return done.stdout + done.stderr


def _until_cann(log: Iterable[str]) -> Iterator[str]:
    """Gives a log's lines, up to where the compiler has a kernel for CANN and finds that missing."""
    has_dump = False
    for line in log:
        has_dump = has_dump or line.startswith(_DUMP_HEADING)
        if has_dump and _NO_CANN.match(line):
            return
        yield line


def _run_until_cann(command: Sequence[str | Path]) -> str:
    """Left to run on, the 950's compiler would blame its own code, and try again in ways that no chip would get."""
    with (
        tempfile.TemporaryDirectory() as scratch,  # which it gets no chance to tidy
        subprocess.Popen(
            command,
            env=_environment_of(command[0]) | {"TMPDIR": scratch},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process,
    ):
        stop = functools.partial(os.killpg, process.pid, signal.SIGKILL)
        watchdog = threading.Timer(_TIMEOUT, stop)
        watchdog.start()
        try:
            return "".join(_until_cann(process.stdout or ()))
        finally:
            watchdog.cancel()
            stop()


@functools.cache
def release(compiler: Path) -> str:
    found = re.search(r" (\d+\.\d+\.\d+)", _run([compiler, "--version"]))
    # The 1.0.0 wheel calls itself 0.1.0.
    return "unknown" if found is None else found[1].replace("0.1.0", "1.0.0")


def _last_dump(log: str) -> str:
    """The exit code tells little, since the last stage fails without CANN."""
    dumps = [dump.partition("\n")[2] for dump in log.split(_DUMP_HEADING)[1:] if "hacc.entry" in dump]
    after_dumps = log.rpartition(_DUMP_HEADING)[2]
    if dumps and not re.search(r"(?m)^loc\(.*error(?!.*hivmc)", after_dumps):
        module = re.search(r"(?ms).*?^\}.*?$", dumps[-1])  # it ends at the first line that is not indented
        if module is not None:
            return module[0]
    causes = re.findall(r"ub overflow[^!\n]*", log)
    causes += re.findall(r"(?im)(?:error|assertion)(?!.*(?:hivmc|Failed to run|Executing)).*$", log)
    raise RuntimeError(f"{NAME} gave no HIVM: {(causes[0] if causes else log)[-400:]}")


def final_hivm(compiler: Path, arguments: Sequence[str]) -> str:
    """Returns the last HIVM in generic form: memory is planned, flags are set and double buffers are selected."""
    generic = "--mlir-print-op-generic"
    if release(compiler) != "1.0.0":
        return _last_dump(
            _run_until_cann([compiler, *arguments, "--mlir-print-ir-before=convert-hivm-to-std", generic])
        )
    # This release can print only after an earlier pass, so the one that remains is run apart.
    synchronised = _last_dump(_run([compiler, *arguments, "--bishengir-print-ir-after=hivm-inject-sync"]))
    return _run([compiler.with_name("bishengir-opt"), "--hivm-enable-multi-buffer", generic], synchronised)
