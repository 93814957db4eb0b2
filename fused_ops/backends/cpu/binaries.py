"""Step 5: builds C into shared libraries, and keeps those on disk.

A file appears whole or not at all, so processes need no lock. It ends with a checksum, since loading a damaged library
can crash the process. Whatever is wrong with the cache costs only a compilation.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path

from fused_ops.backends.cpu.toolchain import FOLDER, CompilerError, Options, Toolchain

_CHECKSUM_BYTES = 32


def cache_dir() -> Path:
    if configured := os.environ.get("FUSED_OPS_CACHE_DIR"):
        return Path(os.path.expanduser(configured)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fused_ops", "cpu").absolute()


@functools.cache
def _translator_digest() -> str:
    sources = sorted(path for path in FOLDER.iterdir() if path.suffix in (".py", ".h", ".c"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _checksum(path: Path, library: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + library).digest()


def _cached(path: Path) -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if content[-_CHECKSUM_BYTES:] == _checksum(path, content[:-_CHECKSUM_BYTES]):
            return ctypes.CDLL(str(path))
    return None


def _store(path: Path, library: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(library + _checksum(path, library))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def load(
    toolchain: Toolchain, name: str, identity: str, write_source: Callable[[], str], options: Options
) -> ctypes.CDLL:
    """`identity` stands for the source, which is written only if it has to be compiled."""
    machine = (platform.system(), platform.machine(), platform.libc_ver())
    key = repr((identity, _translator_digest(), toolchain, toolchain.flags(options), machine))
    path = cache_dir() / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    if library := _cached(path):
        return library
    source = write_source()
    try:
        with tempfile.TemporaryDirectory(prefix="fused_ops-", ignore_cleanup_errors=True) as folder:
            built = Path(folder, path.name)
            toolchain.build_library(source, options, built)
            _store(path, built.read_bytes())
            # Either place may be on a file system that runs nothing.
            return _cached(path) or ctypes.CDLL(str(built))
    except OSError as error:
        raise CompilerError(f"what {toolchain.command[0]} builds cannot be loaded ({error})") from None
