import ast
import re

import pytest
from bad_kernels import findings
from fused_ops_autotune import audit
from fused_ops_autotune.chips import chip
from fused_ops_autotune.compilers.pool import Pool
from support import ROOT

from fused_ops.runtime.tiling import FAMILIES


@pytest.fixture(scope="module")
def compilers():
    with Pool() as pool:
        yield pool


@pytest.mark.parametrize("workload", ["flux1", "dit-xl"])
def test_real_launches_are_vectorised_and_do_not_spill_on_sm_90(compilers, workload):
    items = audit.items_for(chip("sm_90"), workload=workload)
    for item, future in [(item, compilers.submit(item.job)) for item in items]:
        outcome = future.result()
        assert not item.misses(outcome), item.cases[0]
        assert outcome.figures["spilled_bytes"] == 0
        assert outcome.figures["vector_loads"] >= bool(item.job.read_bytes)
    assert sum(bool(item.job.written_bytes) for item in items) >= 12


@pytest.mark.parametrize("name", ["sm_90", "Ascend910B2"])
def test_every_kernel_is_reached(name):
    """A jit function that no other calls is a kernel."""
    defined, called = set(), set()
    for path in (ROOT / "fused_ops/kernels").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef):
                defined.add((path.stem, node.name))
            elif isinstance(node, ast.Call):
                called.add(ast.unparse(node.func).removeprefix("walk."))
    items = audit.items_for(chip(name))
    assert {item.job.function for item in items} == {f"{module}.{n}" for module, n in defined if n not in called}
    assert {item.launch.kernel for item in items} == set(FAMILIES)


@pytest.mark.parametrize("name", ["sm_90", "gfx942"])
@pytest.mark.parametrize(
    ("fault", "block", "finding"),
    [
        ("none", 512, "^$"),
        ("ragged", 512, "loads narrower.*stores narrower"),
        ("none", 2**15, "spills"),
        ("float64", 512, "float64"),
        ("atomic", 512, "atomics"),
        ("syntax", 512, "does not compile"),
    ],
)
def test_each_gpu_check_can_fail(compilers, name, fault, block, finding):
    assert re.search(finding, findings(compilers, chip(name), fault, block))
