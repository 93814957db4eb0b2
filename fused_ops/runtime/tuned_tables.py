"""Files of tuned block configs, one for each device."""

import functools
import hashlib
import importlib.metadata
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fused_ops import backends
from fused_ops.errors import warn_once
from fused_ops.runtime import json_files, tiling
from fused_ops.runtime.json_files import FileFault, NewerFormat
from fused_ops.runtime.targets import Target

FORMAT_VERSION = 1
_PACKAGE = Path(__file__).parent.parent
SHIPPED_DIR = _PACKAGE / "configs"

Entry = dict[str, Any]  # kernel, variant, shape, config, and notes on how it was chosen


def user_dir(configured: str | None) -> Path:
    if configured:
        return Path(configured).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fused_ops"


def path_in(folder: Path, target: Target) -> Path:
    return folder / (re.sub(r"[^\w.]+", "-", target.name).strip("-").lower() + ".json")


@functools.cache
def fingerprint() -> str:
    sources = (path.read_text(encoding="utf-8") for path in sorted((_PACKAGE / "kernels").glob("*.py")))
    return hashlib.sha256("".join(sources).encode()).hexdigest()[:16]


@functools.cache
def triton_version() -> str:
    try:
        import triton
    except ImportError:
        return "none"
    return getattr(triton, "__version__", None) or importlib.metadata.version("triton-ascend")


def _read(path: Path, target: Target) -> list[Any]:
    table = json_files.read(path, FORMAT_VERSION, "entries")
    if table.get("device") != target.name:
        raise FileFault(f"is for the device {table.get('device')!r}, not {target.name!r}")
    if table.get("fingerprint") != fingerprint():
        raise FileFault("is stale: the kernels have changed since it was tuned")
    # Shipped tables serve every supported Triton. A user's can be tuned again.
    tuned_with = str(table.get("triton"))
    if path.parent != SHIPPED_DIR and tuned_with.split(".")[:2] != triton_version().split(".")[:2]:
        raise FileFault(f"is stale: it was tuned with Triton {tuned_with}, and this is {triton_version()}")
    return table["entries"]


def _entry_fault(entry: Any, target: Target) -> str | None:
    fields = {"kernel": str, "variant": str, "shape": list, "config": dict}
    if not isinstance(entry, dict) or not all(isinstance(entry.get(key), kind) for key, kind in fields.items()):
        return "it needs a kernel, a variant, a shape and a config"
    rank = 2 if tiling.FAMILIES.get(entry["kernel"]) == "list" else 3
    if len(entry["shape"]) != rank or not all(type(size) is int and 0 < size < 2**63 for size in entry["shape"]):
        return f"its shape is {entry['shape']}; expected {rank} positive integers"
    return backends.of(target).config_fault(entry["kernel"], entry["config"], target)


@functools.lru_cache(maxsize=64)
def load(path: Path, target: Target) -> list[Entry]:
    """The usable entries. Whatever is wrong with the file costs one warning."""
    if not os.path.exists(path):
        return []
    try:
        entries = _read(path, target)
    except FileFault as fault:
        warn_once(f"the tuned table {path} {fault}. It is not used.")
        return []
    faults = {index: cause for index, entry in enumerate(entries) if (cause := _entry_fault(entry, target))}
    if faults:
        causes = "; ".join(f"entry {index + 1}: {cause}" for index, cause in list(faults.items())[:3])
        warn_once(f"the tuned table {path} has {len(faults)} impossible entries, which are not used ({causes}).")
    return [entry for index, entry in enumerate(entries) if index not in faults]


def key(entry: Entry) -> tuple[str, str, tuple[int, ...]]:
    return entry["kernel"], entry["variant"], tuple(entry["shape"])


def merge(path: Path, target: Target, entries: Iterable[Entry]) -> bool:
    """Add entries to a table, and say whether they were saved. A corrupt or stale file is kept as a backup."""
    try:
        with json_files.locked(path):
            kept = []
            if path.exists():
                if not path.stat().st_mode & 0o222:
                    raise FileFault("is read-only")
                try:
                    kept = [entry for entry in _read(path, target) if not _entry_fault(entry, target)]
                except NewerFormat:
                    raise
                except FileFault:
                    path.replace(path.with_suffix(".json.bak"))
            merged = {key(entry): entry for entry in (*kept, *entries)}
            table = {
                "format_version": FORMAT_VERSION,
                "device": target.name,
                "triton": triton_version(),
                "fingerprint": fingerprint(),
                "entries": [merged[name] for name in sorted(merged)],
            }
            json_files.write(path, table, "entries")
    except (FileFault, OSError) as fault:
        cause = fault if isinstance(fault, FileFault) else f"is read-only or cannot be written ({fault.strerror})"
        warn_once(
            f"the tuned table {path} {cause}. Nothing is saved to it; set FUSED_OPS_CONFIG_DIR to another folder."
        )
        return False
    load.cache_clear()
    return True
