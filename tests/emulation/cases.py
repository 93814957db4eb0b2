"""The catalogue's small cases, which must reach every jit function of every registered kernel."""

from fused_ops_autotune.cases.catalog import FAMILIES
from fused_ops_autotune.compilers.jobs import jobs_of

from fused_ops import backends
from fused_ops.runtime.specs import KERNELS

CASES = [case for family in FAMILIES for case in family.emulated or family.checked]


def functions_in(launches):
    return {(plan.kernel.name, plan.call.function.name) for plan, _ in launches}


def unreached(target):
    """Returns each kernel and jit function that none of the cases launches on the target."""
    reached = set().union(*(functions_in(jobs_of(case, target)) for case in CASES))
    serving = {
        (name, one.name) for name, kernel in KERNELS.items() for one in kernel.functions_for(backends.of(target))
    }
    return serving - reached
