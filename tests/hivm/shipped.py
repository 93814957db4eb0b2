"""The workloads that the shipped table serves."""

from fused_ops_autotune.cases import workloads
from fused_ops_autotune.cases.modulation import ROW_SHAPES

# All parameter lists get the same binaries. That of dit-xl, which also names a row workload, has every variant.
WORKLOADS = [case for case in workloads.select() if case.workload in ROW_SHAPES]
