"""The records that the parts of the sweep share."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from fused_ops_autotune import machine
from fused_ops_autotune.benchmarking import float32_products
from fused_ops_autotune.cases.accuracy import Verdict
from fused_ops_autotune.cases.base import Peers

INTERFACES = ("eager", "aclnn", "nn", "compiled", "patched")
SIZES = ("tiny", "medium", "large", "thin", "odd", "transposed")
# Inductor takes seconds for each side of each call. These show its fixed cost and its kernels' speed.
COMPILED_SIZES = ("tiny", "large")
_MOST_TIMES_EAGERS_ERROR = 2


class Sides(NamedTuple):
    """Holds a matchup's calls, which are ready to be timed."""

    ours: Callable[[], object]
    peers: Peers
    is_accurate: bool  # whether our result passed its check


class Matchup(NamedTuple):
    """Describes one line of the sweep. It holds no tensor until it is set up."""

    function: str  # a public name, such as "optim.AdamW"
    variant: str  # what tells it from the function's other calls, such as "+backward"
    interface: str
    size: str
    shape: str
    dtype: str
    set_up: Callable[[torch.device], Sides]

    @property
    def name(self) -> str:
        return f"{self.function} {self.variant}".strip()


def growth_of_large() -> int:
    """Returns how many times as large as a CPU's this machine's large inputs are."""
    return 8 if machine.cpu_work() is None else 1


def dtype_of_products() -> str:
    """Where torch has no fast bfloat16 products, they would hide all else."""
    return "float32" if float32_products.are_needed(machine.device()) else "bfloat16"


def meet_the_standard(verdicts: Iterable[Verdict]) -> bool:
    return all(verdict.passed for verdict in verdicts)


def are_as_good_as_eager(verdicts: Iterable[Verdict]) -> bool:
    """Judges a result that passes through torch's own operators, which need not meet our standard."""
    return all(one.passed or one.error <= _MOST_TIMES_EAGERS_ERROR * (one.eager_error or 0) for one in verdicts)
