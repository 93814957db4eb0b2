"""The workloads that the shipped table serves."""

from fused_ops_autotune.cases import workloads
from fused_ops_autotune.cases.catalog import FAMILY_OF

# All parameter lists get the same binaries, and that of dit-xl has every variant.
WORKLOADS = [case for case in workloads.select() if FAMILY_OF[case.op].kind == "rows" or case.workload == "dit-xl"]
