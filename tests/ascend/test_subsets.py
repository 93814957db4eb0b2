"""Triton-Ascend's front end aborts on some values that nothing reads, and each subset of gradients leaves others.

So every backward must get through it: any optional operands, any wanted gradients, any dtype.
"""

import dataclasses
import functools
import itertools
from unittest import mock

import pytest
from fused_ops_autotune.cases.base import FLOATS
from fused_ops_autotune.cases.modulation import row_case
from fused_ops_autotune.chips import chip
from fused_ops_autotune.compilers import ascend, bishengir
from fused_ops_autotune.compilers.jobs import jobs_of
from hivm.executor.driver import IS_3_2

from fused_ops.ops.modulation.operators import OPERATORS


def subsets(names):
    return [chosen for count in range(len(names) + 1) for chosen in itertools.combinations(names, count)]


def backwards(op, dtype):
    operator = OPERATORS[op]
    optional = [name for name in operator.arguments if name not in operator.required]
    for given in subsets(optional):
        forms = {name: dtype if name in given else "" for name in optional}
        case = row_case(op, "subsets", (2, 100, 1536), dtype, **forms).having("backward")
        for frozen in subsets([name for name, _ in case.operands])[:-1]:
            yield dataclasses.replace(case, frozen=frozen)


CASES = [case for op in OPERATORS for dtype in FLOATS for case in backwards(op, dtype)]


def is_in_ci(number, case):
    """CI takes LoRA's subsets, with gradients for the streams alone, in float32, and a spread of the rest."""
    wanted = {name for name, _ in case.operands} - set(case.frozen)
    return (case.dtype == "float32" and wanted == {"x", "residual"} & set(dict(case.operands))) or number % 101 == 0


def pytest_generate_tests(metafunc):
    if metafunc.function is test_some_subsets:
        numbered = enumerate(CASES, metafunc.config.getoption("turn"))
        metafunc.parametrize("case", [case for number, case in numbered if is_in_ci(number, case)], ids=name_of)


def name_of(case):
    return "-".join(
        [case.op, case.dtype, *(f"{name}.frozen" if name in case.frozen else name for name, _ in case.operands)]
    )


@pytest.fixture(scope="module")
def front_end(tmp_path_factory):
    """Returns a function that checks a case. The next compiler takes most of the time, and is left out."""
    cache = tmp_path_factory.mktemp("front-end")

    @functools.cache
    def linalg_of(job):
        with (
            mock.patch.object(bishengir, "final_hivm", return_value="left out"),
            mock.patch.object(ascend, "_cache_for", return_value=cache),
        ):
            linalg = ascend.lower(job).linalg
        kernel = job.function.load()
        (kernel.cache if IS_3_2 else kernel.device_caches).clear()
        return linalg

    def check(case):
        jobs = [job for plan, job in jobs_of(case, chip("Ascend910B2")) if plan.report.kernel.endswith("backward")]
        assert all("func.func @on_chip_backward" in linalg_of(job) for job in jobs)
        assert jobs or (case.op == "gated_residual" and "x" in case.frozen)  # which passes its gradient on

    return check


def test_some_subsets(case, front_end):
    front_end(case)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_every_subset(case, front_end):
    front_end(case)
