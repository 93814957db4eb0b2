import ast

import torch
from fused_ops_autotune.cases.adam import adam_case
from fused_ops_autotune.cases.base import with_backward
from fused_ops_autotune.cases.catalog import ROW_FAMILIES, build
from fused_ops_autotune.cases.lists import LIST_OPS, list_case
from fused_ops_autotune.cases.modulation import row_case, transposed_result_cases
from fused_ops_autotune.cases.rules import RULE_OPS, rule_case
from fused_ops_autotune.cases.sizing import resized
from support import ROOT, observed

import fused_ops
from fused_ops.runtime.specs import KERNELS


def declared_functions():
    return {function for kernel in KERNELS.values() for function in kernel.functions}


def test_every_kernel_in_the_source_has_a_spec():
    """A jit function that no other calls, or reduces with, is a kernel."""
    defined, used = set(), set()
    for path in [*ROOT.glob("fused_ops/**/kernels/*.py"), *ROOT.glob("fused_ops/**/*kernels.py")]:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef):
                defined.add((module, node.name))
            elif isinstance(node, ast.Call) and not (called := ast.unparse(node.func)).startswith("tl."):
                used.add(called.rpartition(".")[2])
            elif isinstance(node, ast.Call) and called == "tl.reduce":
                used.add(ast.unparse(node.args[2]))
    assert {(module, name) for module, name in defined if name not in used} == declared_functions()


def test_every_kernel_runs_in_the_interpreter():
    cases = [row_case("ada_layer_norm", "", (2, 9, 64), "float32", x=x) for x in ("float32", "float32 transposed")]
    cases = with_backward(cases) + [list_case(op, "", [(99,)], "float32") for op in LIST_OPS]
    cases += [resized(case, 1, 3) for family in ROW_FAMILIES for case in family.checked[:2]]
    cases += transposed_result_cases("", (2, 9, 64))
    cases += [rule_case(op, "", [(9, 64), (99,)], "float32") for op in RULE_OPS]
    with fused_ops.use_backend("interpreter"), observed() as seen:
        for case in [*cases, adam_case("", [(99,)], "float32", "clip")]:
            assert all(verdict.passed for verdict in build(case, torch.device("cpu")).verdicts()), case
    assert {plan.call.function for plan, _ in seen} == declared_functions()
