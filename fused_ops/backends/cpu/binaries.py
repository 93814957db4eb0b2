"""Step 5: builds C into shared libraries, and keeps those on disk.

A file appears whole or not at all, so processes need no lock. It ends with a checksum, since loading a damaged library
can crash the process. Whatever is wrong with the cache costs only a compilation.

Loading a library runs its code. So a file is used only if nobody else can have written it, and what is loaded is a
private copy of the bytes that were checked.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import stat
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


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _cached(path: Path) -> bytes | None:
    # A link could lead to any file of ours, and a pipe would never open.
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        if _is_private(os.fstat(file.fileno())):
            content = file.read()
            library, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
            if checksum == _checksum(path, library):
                return library
    return None


def _store(path: Path, library: bytes) -> None:
    with contextlib.suppress(OSError):
        for folder in reversed(path.parents):
            if not folder.exists():
                folder.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as drafts:
            draft = Path(drafts, path.name)
            draft.touch(mode=0o600)
            draft.write_bytes(library + _checksum(path, library))
            draft.replace(path)


def _load_copy(library: bytes, name: str, parent: Path | None) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="fused_ops-", dir=parent, ignore_cleanup_errors=True) as folder:
        copy = Path(folder, name)
        copy.write_bytes(library)
        return ctypes.CDLL(str(copy))


def _build(toolchain: Toolchain, source: str, options: Options) -> bytes:
    with tempfile.TemporaryDirectory(prefix="fused_ops-") as folder:
        built = Path(folder, "kernel.so")
        toolchain.build_library(source, options, built)
        return built.read_bytes()


def load(
    toolchain: Toolchain, name: str, identity: str, write_source: Callable[[], str], options: Options
) -> ctypes.CDLL:
    """`identity` stands for the source, which is written only if it has to be compiled."""
    machine = (platform.system(), platform.machine(), platform.libc_ver())
    key = repr((identity, _translator_digest(), toolchain, toolchain.flags(options), machine))
    path = cache_dir() / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    try:
        library = _cached(path)
        if library is None:
            library = _build(toolchain, write_source(), options)
            _store(path, library)
        try:
            return _load_copy(library, path.name, parent=None)
        except OSError:  # the temporary folder may be on a file system that runs nothing
            if not _is_private(path.parent.stat()):
                raise
            return _load_copy(library, path.name, parent=path.parent)
    except OSError as error:
        raise CompilerError(f"what {toolchain.command[0]} builds cannot be loaded ({error})") from None
