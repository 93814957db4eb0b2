"""Reading and writing the versioned JSON files that users keep: tuned tables, shapes and results."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

MAX_BYTES = 16 * 2**20
MAX_ITEMS = 20_000
MAX_DEPTH = 16


class FileFault(ValueError):
    """The message completes a sentence that starts with the file's name."""


class NewerFormat(FileFault):
    pass


def _check_size(size: int, items: int = 0) -> None:
    if size > MAX_BYTES:
        raise FileFault(f"is larger than the limit of {MAX_BYTES // 2**20} MiB")
    if items > MAX_ITEMS:
        raise FileFault(f"lists {items:,} items, more than the limit of {MAX_ITEMS:,}")


def _is_too_deep(document: object) -> bool:
    level = [document]
    for _ in range(MAX_DEPTH):
        members = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, (dict, list))]
        level = [member for group in members for member in group]
    return any(isinstance(one, (dict, list)) for one in level)


def _parse(content: bytes) -> Any:
    too_deep = FileFault(f"is nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        document = json.loads(content)  # given bytes, json handles byte order marks and UTF-16
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise FileFault(f"is corrupt: {error}") from None
    if _is_too_deep(document):
        raise too_deep
    return document


def field(document: dict[str, Any], key: str, expected: str, holds: Callable[[Any], bool]) -> Any:
    """Returns a field's value. A wrong one is named as the file spells it."""
    if key not in document:
        raise FileFault(f"is corrupt: it has no {key}")
    if not holds(document[key]):
        raise FileFault(f"is corrupt: its {key} is {json.dumps(document[key]):.80}; expected {expected}")
    return document[key]


def read(path: Path, format_version: int, listing: str) -> dict[str, Any]:
    """Returns a document whose `listing` key holds a list."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise FileFault(f"cannot be read: {error.strerror}") from None
    _check_size(len(content))
    document = _parse(content)
    if not isinstance(document, dict):
        raise FileFault(f"is corrupt: it holds {json.dumps(document):.80}; expected an object")
    version = field(document, "format_version", "an integer from 1 up", lambda value: type(value) is int and value > 0)
    if version > format_version:
        raise NewerFormat(f"has format version {version}, newer than this release's {format_version}")
    _check_size(len(content), len(field(document, listing, "a list", lambda value: isinstance(value, list))))
    return document


def followed(path: Path) -> Path:
    """Returns where a symbolic link leads, whether or not anything is there yet."""
    return Path(os.path.realpath(path))


def is_special(path: Path) -> bool:
    """Returns whether it is a pipe or a device, say. Reading one can wait for ever, and replacing one destroys it."""
    return os.path.exists(path) and not os.path.isfile(path)


def write(path: Path, document: dict[str, Any], listing: str) -> None:
    """Replaces the file atomically. Each item of `listing` gets one line, so that diffs are readable."""
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in document.items() if key != listing]
    items = ",\n".join(f"    {json.dumps(item)}" for item in document[listing])
    content = "\n".join(["{", *lines, f'  "{listing}": [', items, "  ]", "}\n"]).encode()
    _check_size(len(content), len(document[listing]))
    if is_special(path):
        path.write_bytes(content)
        return
    path = followed(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        draft.write_bytes(content)
        if os.path.lexists(path):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold this around a read, merge and write."""
    from filelock import FileLock

    if is_special(path):
        raise FileFault("is not a regular file")
    path = followed(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock"), timeout=60):
        yield
