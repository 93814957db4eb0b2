"""Reading and writing the versioned JSON files that users keep: tuned tables, shapes and results."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class FileFault(ValueError):
    """The message completes a sentence that starts with the file's name."""


class NewerFormat(FileFault):
    pass


def read(path: Path, format_version: int, listing: str) -> dict[str, Any]:
    """A document whose `listing` key holds a list of objects."""
    try:
        document = json.loads(path.read_bytes())  # given bytes, json handles byte order marks and UTF-16
    except OSError as error:
        raise FileFault(f"cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise FileFault(f"is corrupt: {error}") from None
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise FileFault("is corrupt: it has no format_version")
    if version > format_version:
        raise NewerFormat(f"has format version {version}, newer than this release's {format_version}")
    if not isinstance(document.get(listing), list):
        raise FileFault(f"is corrupt: it has no list of {listing}")
    return document


def write(path: Path, document: dict[str, Any], listing: str) -> None:
    """Replace the file atomically. Each item of `listing` gets one line, so that diffs are readable."""
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in document.items() if key != listing]
    items = ",\n".join(f"    {json.dumps(item)}" for item in document[listing])
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        draft.write_text("\n".join(["{", *lines, f'  "{listing}": [', items, "  ]", "}\n"]), encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold this around a read, merge and write."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock"), timeout=60):
        yield
