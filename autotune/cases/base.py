"""The description of a call, and what can be done once it has tensors."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence

import torch
from fused_ops_autotune.cases.accuracy import Verdict
from torch import Tensor

from fused_ops.backends import has_streams
from fused_ops.runtime.specs import AnyKernel

DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "int32")}

FLOATS = ("float32", "float16", "bfloat16")

Shapes = Sequence[Sequence[int]]
Peers = dict[str, Callable[[], Callable[[], object]]]

MAX_ELEMENTS = 2**40  # of a case
MAX_TENSORS = 100_000  # in a list


@dataclasses.dataclass(frozen=True)
class Case:
    op: str
    workload: str
    shapes: tuple[tuple[int, ...], ...]  # of each stream of a row operator, or of each entry of a list
    operands: tuple[tuple[str, str], ...]  # (argument, "dtype [layout]"). Each family has its own layouts
    # "backward", "frozen" (gradients for the streams only), "misaligned", "transposed" (in memory), and its own
    options: tuple[str, ...] = ()
    # For a backward: the operands that need no gradient, and the results that get none.
    frozen: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    settings: tuple[tuple[str, int], ...] = ()  # the numbers that its family needs

    @property
    def name(self) -> str:
        return " ".join([self.op, *self.options])

    @property
    def dtype(self) -> str:
        return self.operands[0][1].split()[0]

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    def __str__(self) -> str:
        return f"{self.name} {self.workload} {self.dtype}"

    def having(self, *options: str) -> "Case":
        return dataclasses.replace(self, options=(*self.options, *options))


def with_backward(cases: Sequence[Case]) -> list[Case]:
    return [variant for case in cases for variant in (case, case.having("backward"))]


def label_of(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


class Trial(abc.ABC):
    """Runs a case on scratch tensors of its own."""

    bytes_moved: int  # the fewest that the operator must read and write
    bytes_held: int  # by the trial, its results and its oracle, roughly

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        # Most other devices, such as Ascend's and Apple's, have no float64.
        self.oracle_device = device if device.type in ("cuda", "meta") else torch.device("cpu")
        self._drawn_on = device if has_streams(device) else torch.device("cpu")  # not every device has a generator
        self._generator = None if device.type == "meta" else torch.Generator(self._drawn_on).manual_seed(0)

    def random(self, shape: Sequence[int], dtype: str) -> Tensor:
        offset = int("misaligned" in self.case.options)
        where = self.device if self._generator is None else self._drawn_on
        flat = torch.empty(math.prod(shape) + offset, dtype=DTYPES[dtype], device=where)
        if self._generator is not None and dtype == "int32":
            flat[offset:].random_(-(2**31), 2**31, generator=self._generator)
        elif self._generator is not None:
            flat[offset:].normal_(generator=self._generator)
        return flat.to(self.device)[offset:].view(shape)

    def exact(self, tensor: Tensor) -> Tensor:
        wide = torch.float64 if tensor.is_floating_point() else torch.int64
        return tensor.detach().to(self.oracle_device).to(wide, copy=True)

    @abc.abstractmethod
    def run(self) -> object:
        """Runs our operator once."""

    @abc.abstractmethod
    def peers(self) -> Peers:
        """Returns, for each peer, a function that sets it up and returns its equivalent of `run`."""

    @abc.abstractmethod
    def verdicts(self, with_eager: bool = False) -> list[Verdict]:
        """Runs once, and judges every result against PyTorch's own operator in float64.

        The oracle is computed on the first call only, so judging many configs costs little.
        """


class ListTrial(Trial):
    """Runs a case of a list operator or an optimizer."""

    def random(self, shape: Sequence[int], dtype: str) -> Tensor:
        if "transposed" in self.case.options and len(shape) == 2:
            return super().random(shape[::-1], dtype).T
        return super().random(shape, dtype)

    @staticmethod
    @abc.abstractmethod
    def covers(case: Case) -> list[AnyKernel]:
        """Returns the kernels that the case is there to check and tune. Setting it up may launch others."""
