"""For maintainers: which of the forwards that `patch` relies on have changed in a diffusers release, and how.

    python -m fused_ops.integrations.diffusers.changes OLD NEW

Each is a folder that holds a `diffusers` package, which is read and never imported. `make diffusers-changes` downloads
NEW and runs this. The exit status is 1 if `patch` would leave something of NEW's unfused for that reason.
"""

import argparse
import ast
import difflib
import sys
from pathlib import Path
from typing import NamedTuple

from fused_ops.integrations.diffusers import norms
from fused_ops.integrations.diffusers.families import RULES
from fused_ops.integrations.diffusers.sources import digest_of_definition


class _Method(NamedTuple):
    class_path: str
    name: str

    def __str__(self) -> str:
        return f"{self.class_path}.{self.name}"


_Release = dict[_Method, ast.FunctionDef]


def _read(folder: Path) -> _Release:
    root, methods = folder / "diffusers" / "models", {}
    for path in sorted(root.rglob("*.py")):
        module = ".".join(path.relative_to(root).with_suffix("").parts)
        for kind in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(kind, ast.FunctionDef):
                methods[_Method(module, kind.name)] = kind
            elif isinstance(kind, ast.ClassDef):
                for function in kind.body:
                    if isinstance(function, ast.FunctionDef):
                        methods[_Method(f"{module}.{kind.name}", function.name)] = function
    return methods


def _checked_digests() -> dict[_Method, set[str]]:
    checked = {_Method(path, "forward"): set(digests) for path, digests in norms.DIGESTS.items()}
    for rule in RULES:
        for path in rule.classes:
            for name, digests in {rule.method: rule.digests, **rule.inlined}.items():
                checked.setdefault(_Method(path, name), set()).update(digests)
            for name, digests in rule.inlined_functions.items():
                for module in (path.rpartition(".")[0], "embeddings"):  # which defines it, or is imported from
                    checked.setdefault(_Method(module, name), set()).update(digests)
    return checked


def _lines(definition: ast.FunctionDef | None) -> list[str]:
    return [] if definition is None else ast.unparse(definition).splitlines()


def _changes(old: _Release, new: _Release) -> list[str]:
    found = []
    for method, digests in _checked_digests().items():
        if method not in new:
            if method in old:
                found.append(f"{method} is gone.")
        elif (digest := digest_of_definition(new[method])) not in digests:
            difference = difflib.unified_diff(_lines(old.get(method)), _lines(new[method]), "old", "new", lineterm="")
            found.append("\n".join([f"{method} has changed. Its digest is now {digest}.", *difference]))
    return found


def _new_names(old: _Release, new: _Release) -> list[str]:
    """Returns the new classes whose forward a rule already covers, so that their name is all that it lacks."""
    checked = _checked_digests()
    owners = {digest: rule.classes[0] for rule in RULES for digest in rule.digests}
    found = []
    for method, definition in new.items():
        is_new = method.name in ("forward", "__call__") and method not in old and method not in checked
        if is_new and (owner := owners.get(digest_of_definition(definition))):
            found.append(f"{method.class_path} is new, and has the forward of {owner}.")
    return found


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", type=Path, help="a release that patch supports")
    parser.add_argument("new", type=Path, help="the release to examine")
    folders = parser.parse_args(arguments)
    for folder in (folders.old, folders.new):
        if not (folder / "diffusers" / "models").is_dir():
            parser.error(f"{folder} holds no diffusers package")
    old, new = _read(folders.old), _read(folders.new)
    changes = _changes(old, new)
    print(*changes, *_new_names(old, new), f"Methods that need a look: {len(changes)}.", sep="\n\n")
    return 1 if changes else 0


if __name__ == "__main__":
    sys.exit(main())
