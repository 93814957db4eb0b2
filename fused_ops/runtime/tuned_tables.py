"""Files of tuned block configs, one for each device."""

import functools
import hashlib
import importlib.metadata
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from fused_ops import backends
from fused_ops.backends.targets import Target
from fused_ops.errors import warn_once
from fused_ops.runtime import json_files, tiling
from fused_ops.runtime.json_files import FileFault, NewerFormat

FORMAT_VERSION = 1
_PACKAGE = Path(__file__).parent.parent
SHIPPED_DIR = _PACKAGE / "configs"

Entry = dict[str, Any]  # kernel, variant, shape, config, and notes on how it was chosen
Key = tuple[str, str, tuple[int, ...]]


class _Table(NamedTuple):
    entries: list[Entry]  # those that can work
    tuned_with: dict[str, Any]  # the kernels' fingerprint and Triton's version, unless an entry has its own


_NO_TABLE = _Table([], {})


def user_dir(configured: str | None) -> Path:
    if configured:
        folder = Path(os.path.expanduser(configured))
        if str(folder).startswith("~"):
            warn_once(f"FUSED_OPS_CONFIG_DIR is {configured}, but no user has that name. It is taken literally.")
        return folder
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fused_ops"


def path_in(folder: Path, target: Target) -> Path:
    return folder / (re.sub(r"[^\w.]+", "-", target.name).strip("-").lower() + ".json")


@functools.cache
def fingerprint() -> str:
    sources = (path.read_text(encoding="utf-8") for path in sorted((_PACKAGE / "kernels").rglob("*.py")))
    return hashlib.sha256("".join(sources).encode()).hexdigest()[:16]


@functools.cache
def triton_version() -> str:
    try:
        import triton
    except ImportError:
        return "none"
    return getattr(triton, "__version__", None) or importlib.metadata.version("triton-ascend")


def _in_use() -> dict[str, str]:
    return {"triton": triton_version(), "fingerprint": fingerprint()}


def _entry_fault(entry: Any, target: Target) -> str | None:
    fields = {"kernel": str, "variant": str, "shape": list, "config": dict}
    if not isinstance(entry, dict) or not all(isinstance(entry.get(key), kind) for key, kind in fields.items()):
        return "it needs a kernel, a variant, a shape and a config"
    rank = 2 if tiling.FAMILIES.get(entry["kernel"]) == "list" else 3
    if len(entry["shape"]) != rank or not all(type(size) is int and 0 < size < 2**63 for size in entry["shape"]):
        return f"its shape is {entry['shape']}; expected {rank} positive integers"
    return backends.of(target).config_fault(entry["kernel"], entry["config"], target)


def _read(path: Path, target: Target) -> _Table:
    if json_files.is_special(path):
        raise FileFault("is not a regular file")
    table = json_files.read(path, FORMAT_VERSION, "entries")
    if table.get("device") != target.name:
        raise FileFault(f"is for the device {table.get('device')!r:.80}, not {target.name!r}")
    entries = table["entries"]
    faults = {index: cause for index, entry in enumerate(entries) if (cause := _entry_fault(entry, target))}
    if faults:
        causes = "; ".join(f"entry {index + 1}: {cause:.200}" for index, cause in list(faults.items())[:3])
        warn_once(f"the tuned table {path} has {len(faults)} impossible entries, which are not used ({causes}).")
    usable = [entry for index, entry in enumerate(entries) if index not in faults]
    return _Table(usable, {name: table.get(name) for name in _in_use()})


@functools.lru_cache(maxsize=64)
def _loaded(path: Path, target: Target) -> _Table:
    if not os.path.exists(path):
        return _NO_TABLE
    try:
        return _read(path, target)
    except FileFault as fault:
        warn_once(f"the tuned table {path} {fault}. It is not used.")
        return _NO_TABLE


def load(path: Path, target: Target) -> list[Entry]:
    """The usable entries, whichever release tuned them. Whatever is wrong with the file costs one warning."""
    return _loaded(path, target).entries


def forget() -> None:
    """Make `load` read the files again."""
    _loaded.cache_clear()


def key(entry: Entry) -> Key:
    return entry["kernel"], entry["variant"], tuple(entry["shape"])


def _origin(entry: Entry, table: _Table) -> dict[str, Any]:
    return {name: entry.get(name, value) for name, value in table.tuned_with.items()}


def outdated(path: Path, target: Target) -> set[Key]:
    """The entries that were tuned with other kernels or another Triton release. A better config may exist now."""
    table, found = _loaded(path, target), set()
    for entry in table.entries:
        origin = _origin(entry, table)
        same_triton = str(origin["triton"]).split(".")[:2] == triton_version().split(".")[:2]
        # Shipped tables serve every supported Triton.
        if origin["fingerprint"] != fingerprint() or not (same_triton or path.parent == SHIPPED_DIR):
            found.add(key(entry))
    return found


def _entries_to_keep(path: Path, target: Target) -> list[Entry]:
    """Older entries take their origin with them, since the file's header is about to change."""
    if not path.exists():
        return []
    if not path.stat().st_mode & 0o222:
        raise FileFault("is read-only")
    try:
        table = _read(path, target)
    except NewerFormat:
        raise
    except FileFault:
        damaged = json_files.followed(path)
        damaged.replace(damaged.with_name(f"{damaged.name}.bak"))
        return []
    if table.tuned_with == _in_use():
        return table.entries
    return [entry | _origin(entry, table) for entry in table.entries]


def merge(path: Path, target: Target, entries: Iterable[Entry]) -> bool:
    """Add entries to a table, and say whether they were saved. A corrupt file is kept as a backup."""
    try:
        with json_files.locked(path):
            merged = {key(entry): entry for entry in (*_entries_to_keep(path, target), *entries)}
            header = {"format_version": FORMAT_VERSION, "device": target.name, **_in_use()}
            json_files.write(path, header | {"entries": [merged[name] for name in sorted(merged)]}, "entries")
    except (FileFault, OSError) as fault:
        cause = fault if isinstance(fault, FileFault) else f"is read-only or cannot be written ({fault.strerror})"
        warn_once(
            f"the tuned table {path} {cause}. Nothing is saved to it; set FUSED_OPS_CONFIG_DIR to another folder."
        )
        return False
    forget()
    return True
