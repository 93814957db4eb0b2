"""Files of tuned block configs, one for each device."""

import functools
import importlib.metadata
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from typing_extensions import NotRequired, TypedDict

from fused_ops import backends
from fused_ops.backends.base import Target
from fused_ops.backends.config import Values
from fused_ops.errors import warn_once
from fused_ops.runtime import json_files
from fused_ops.runtime.json_files import FileFault, NewerFormat
from fused_ops.runtime.plans import Configured
from fused_ops.runtime.specs import KERNELS

FORMAT_VERSION = 1
SHIPPED_DIR = Path(__file__).parent.parent / "configs"
FITTED = "fitted, not timed"  # the method of an entry that was chosen with no chip


class TunedEntry(TypedDict):
    kernel: str
    variant: str
    shape: list[int]
    config: dict[str, int]
    revision: NotRequired[int]  # the kernel's
    triton: NotRequired[object]  # if it is not the table's
    method: NotRequired[str]  # that chose the config
    seconds: NotRequired[float]
    default_seconds: NotRequired[float]


Key = tuple[str, str, tuple[int, ...]]  # kernel, variant and shape


class _Table(NamedTuple):
    entries: list[TunedEntry]  # those that can work
    triton: object  # the version that tuned them, unless an entry has its own


_NO_TABLE = _Table([], None)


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
def triton_version() -> str:
    try:
        import triton
    except ImportError:
        return "none"
    return getattr(triton, "__version__", None) or importlib.metadata.version("triton-ascend")


def new_entry(configured: Configured, config: Values, method: str) -> TunedEntry:
    return TunedEntry(
        kernel=configured.kernel.name,
        variant=configured.problem.variant,
        shape=list(configured.problem.shape),
        config=dict(config),
        revision=configured.kernel.revision,
        method=method,
    )


def is_fitted(entry: TunedEntry) -> bool:
    return entry.get("method") == FITTED


def _entry_fault(entry: object, target: Target) -> str | None:
    fields = {"kernel": str, "variant": str, "shape": list, "config": dict}
    if not isinstance(entry, dict) or not all(isinstance(entry.get(key), kind) for key, kind in fields.items()):
        return "it needs a kernel, a variant, a shape and a config"
    kernel, shape, values = KERNELS.get(entry["kernel"]), entry["shape"], entry["config"]
    if kernel is None or not kernel.is_tunable:
        return "no kernel of that name has a block config"
    if len(shape) != kernel.tiling.shape_rank or not all(type(size) is int and 0 < size < 2**63 for size in shape):
        return f"its shape is {shape}; expected {kernel.tiling.shape_rank} positive integers"
    if fault := kernel.tiling.config_type.values_fault(values):
        return fault
    if missing := set(kernel.tiling.config_type.names_on(target.backend)) - set(
        kernel.tiling.config_type.completed(values)
    ):
        return f"it lacks {', '.join(sorted(missing))}"
    return backends.of(target).config_fault(kernel.tiling.config_type(**values), target)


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
    return _Table(usable, table.get("triton"))


@functools.lru_cache(maxsize=64)
def _loaded(path: Path, target: Target) -> _Table:
    if not os.path.exists(path):
        return _NO_TABLE
    try:
        return _read(path, target)
    except FileFault as fault:
        warn_once(f"the tuned table {path} {fault}. It is not used.")
        return _NO_TABLE


def load(path: Path, target: Target) -> list[TunedEntry]:
    """Returns the usable entries, whichever release tuned them. Whatever is wrong with the file costs one warning."""
    return _loaded(path, target).entries


def forget() -> None:
    """Makes `load` read the files again."""
    _loaded.cache_clear()


def key(entry: TunedEntry) -> Key:
    return entry["kernel"], entry["variant"], tuple(entry["shape"])


def key_of(configured: Configured) -> Key:
    return configured.kernel.name, configured.problem.variant, configured.problem.shape


def outdated(path: Path, target: Target) -> set[Key]:
    """Returns the entries that were tuned with another revision or Triton release. A better config may exist now."""
    table, found = _loaded(path, target), set()
    for entry in table.entries:
        same_kernel = entry.get("revision") == KERNELS[entry["kernel"]].revision
        same_triton = str(entry.get("triton", table.triton)).split(".")[:2] == triton_version().split(".")[:2]
        # Shipped tables serve every supported Triton.
        if not same_kernel or not (same_triton or path.parent == SHIPPED_DIR):
            found.add(key(entry))
    return found


def _entries_to_keep(path: Path, target: Target) -> list[TunedEntry]:
    """Older entries take their Triton version with them, since the file's header is about to change."""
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
    if table.triton == triton_version():
        return table.entries
    return [entry | {"triton": entry.get("triton", table.triton)} for entry in table.entries]


def write(path: Path, target: Target, entries: Iterable[TunedEntry]) -> None:
    """Replaces a table, atomically. Of entries with one key, the last is kept."""
    by_key = {key(entry): entry for entry in entries}
    header = {"format_version": FORMAT_VERSION, "device": target.name, "triton": triton_version()}
    json_files.write(path, header | {"entries": [by_key[name] for name in sorted(by_key)]}, "entries")
    forget()


def merge(path: Path, target: Target, entries: Iterable[TunedEntry]) -> bool:
    """Adds entries to a table, and returns whether they were saved. A corrupt file is kept as a backup."""
    try:
        with json_files.locked(path):
            write(path, target, [*_entries_to_keep(path, target), *entries])
    except (FileFault, OSError) as fault:
        cause = fault if isinstance(fault, FileFault) else f"is read-only or cannot be written ({fault.strerror})"
        warn_once(
            f"the tuned table {path} {cause}. Nothing is saved to it; set FUSED_OPS_CONFIG_DIR to another folder."
        )
        return False
    return True
