"""What docs/architecture.md says about imports."""

import ast
import graphlib
import re

import pytest
from support import ROOT

# Each imports only from those before it.
LIBRARY = (
    "torch_internals errors sizes checks abi kernels backends runtime multi_tensor rows ops aclnn nn optim "
    "integrations configs"
)
COMMAND = (
    "terminal machine chips ascend_stack info cases timing compilers checking benchmarking auditing tuning cli __main__"
)


def modules_of(folder, package):
    found = {}
    for path in (ROOT / folder).rglob("*.py"):
        parts = path.relative_to(ROOT / folder).with_suffix("").parts
        found[".".join((package, *parts)).removesuffix(".__init__")] = ast.parse(path.read_text())
    return found


MODULES = modules_of("fused_ops", "fused_ops") | modules_of("autotune", "fused_ops_autotune")


def imports_of(tree):
    """Includes the imports inside functions, and those for type checking."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                member = f"{node.module}.{alias.name}"
                names.add(member if member in MODULES else node.module)
    return names & MODULES.keys()


def test_no_import_circle():
    order = graphlib.TopologicalSorter({name: imports_of(tree) for name, tree in MODULES.items()}).static_order()
    assert set(order) == set(MODULES)


@pytest.mark.parametrize(
    ("package", "layers"), [("fused_ops", LIBRARY.split()), ("fused_ops_autotune", COMMAND.split())]
)
def test_folders_import_only_from_those_below(package, layers):
    def level(name):
        return layers.index(name.split(".")[1])

    for name, tree in MODULES.items():
        if name.startswith(f"{package}."):
            inside = [other for other in imports_of(tree) if other.startswith(f"{package}.")]
            assert [other for other in inside if level(other) > level(name)] == [], name


def test_the_library_does_not_import_the_command():
    for name, tree in MODULES.items():
        if not name.startswith("fused_ops_autotune"):
            assert not any(other.startswith("fused_ops_autotune") for other in imports_of(tree)), name


def test_the_command_reads_nothing_private_of_the_library():
    for name, tree in MODULES.items():
        if name.startswith("fused_ops_autotune"):
            attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
            private = [node for node in attributes if re.match(r"_(?!_|replace$|asdict$|fields$)", node.attr)]
            owners = {ast.unparse(node.value) for node in private}
            assert owners <= {"self", "super()", "torch"}, name
            sources = [
                node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "fused_ops" in node.module
            ]
            assert not any("._" in f"{node.module}.{alias.name}" for node in sources for alias in node.names), name


def test_every_package_is_installed():
    listed = (ROOT / "pyproject.toml").read_text()
    packages = {name.rpartition(".")[0] for name in MODULES} - {""}
    assert [package for package in packages if f'"{package}",' not in listed] == []
