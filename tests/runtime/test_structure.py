"""What docs/architecture.md says about imports."""

import ast
import graphlib
import re

import pytest
from support import ROOT

# Each imports only from those before it.
LIBRARY = (
    "torch_internals errors sizes checks abi kernels backends runtime multi_tensor rows ops optim aclnn nn "
    "rewrite patching configs"
)
COMMAND = (
    "terminal machine chips info cases timing compilers checking benchmarking auditing tuning running cli __main__"
)


def modules_of(folder, package):
    found = {}
    for path in (ROOT / folder).rglob("*.py"):
        parts = path.relative_to(ROOT / folder).with_suffix("").parts
        found[".".join((package, *parts)).removesuffix(".__init__")] = ast.parse(path.read_text())
    return found


PACKAGES = {"fused_ops": "fused_ops", "autotune": "fused_ops_autotune"}  # by their folders
MODULES = {name: tree for pair in PACKAGES.items() for name, tree in modules_of(*pair).items()}


def imports_of(tree):
    """Includes the imports inside functions, and those for type checking."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"these tests cannot follow `{ast.unparse(node)}`"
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


def operator_words(text):
    """Returns the words that name an operator or a part of one, as in `is_norm`, `NormConfig` and "the gate"."""
    text = text.replace("hold_modulation", "")  # a public parameter of the config of every row kernel
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)]
    parts = r"norm(s|ali[sz]\w+)?|modulat\w+|gate[ds]?|residual|scale|shift|bias|weight|rms|rope|activations?|gelu|silu"
    return [word for word in words if re.fullmatch(parts, word)]


def test_the_row_engine_names_no_operator():
    found = {path.name: operator_words(path.read_text()) for path in (ROOT / "fused_ops/rows").glob("*.py")}
    assert {name: words for name, words in found.items() if words} == {}
    assert "dispatch.py" in found
    assert operator_words("is_norm, NormConfig, GELU_TANH, held modulation") == ["norm", "norm", "gelu", "modulation"]


def underscored_names(tree):
    """Returns those that the code imports from this project, or reads from anything but `self` and torch."""
    found = []
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found += [name for alias in node.names if (name := prefix + alias.name).startswith("fused_ops")]
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()", "torch"):
            found.append(f".{node.attr}")
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            found += [f".{name.value}" for name in node.args[1:2] if isinstance(name, ast.Constant)]
    return [name for name in found if re.search(r"\._(?!_|replace$|asdict$|fields$)", name)]


def test_the_command_uses_no_underscored_name_of_another_module():
    """It does import the library's internal modules, such as the specs that it tunes. The two are released as one."""
    found = {name: underscored_names(tree) for name, tree in MODULES.items() if name.startswith("fused_ops_autotune")}
    assert {name: names for name, names in found.items() if names} == {}
    assert "fused_ops_autotune.cli" in found


@pytest.mark.parametrize(
    "source",
    [
        "import fused_ops.optim._adam",
        "from fused_ops.optim import _adam",
        "from fused_ops.optim._adam import Adam",
        "fused_ops.optim._adam.Adam",
        "self.optimizer._rule",
        "getattr(optimizer, '_rule')",
    ],
)
def test_an_underscored_name_is_seen(source):
    assert underscored_names(ast.parse(source))
    assert not underscored_names(ast.parse(source.replace("_adam", "adam").replace("_rule", "rule")))


def test_every_package_is_installed():
    (listed,) = re.findall(r"^packages = (\[.*?\])", (ROOT / "pyproject.toml").read_text(), re.M | re.S)
    folders = {
        ".".join((package, *path.parent.relative_to(ROOT / folder).parts))
        for folder, package in PACKAGES.items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert set(ast.literal_eval(listed)) == folders
