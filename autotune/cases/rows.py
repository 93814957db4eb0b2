"""What the families of row operators share: trials that go through autograd, and shapes that start with B and S."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from fused_ops_autotune.cases import accuracy
from fused_ops_autotune.cases.base import Case, Peers, Trial, with_backward
from fused_ops_autotune.cases.family import Call, Family, names_in
from torch import Tensor

from fused_ops import torch_internals

_CPU_ELEMENTS = 2**25  # 64 MiB in 16 bits

Tensors = dict[str, Tensor]


def _is_per_token(tensor: Tensor) -> bool:
    return tensor.dim() >= 3 and tensor.shape[1] > 1


class RowTrial(Trial):
    """An operand that has tokens has them along its second dimension."""

    eager: Callable[..., Tensors]  # the expression that a model would have. Given float64, it is the oracle
    ours: Callable[..., Tensors]
    streams: tuple[str, ...]  # the operands that keep their gradients when the others are frozen
    constants: tuple[str, ...] = ()  # those that never have one

    def __init__(self, case: Case, device: torch.device, results: Mapping[str, Sequence[int]]) -> None:
        """`results` has their shapes."""
        super().__init__(case, device)
        self.backward = "backward" in case.options
        self.tokens = sum(shape[1] for shape in case.shapes)
        self.given = self.operands()
        for name, tensor in self.given.items():
            frozen = name in (*case.frozen, *self.constants) or ("frozen" in case.options and name not in self.streams)
            tensor.requires_grad_(self.backward and not frozen)
        used = [name for name in results if self.backward and name not in case.unused]
        self.incoming = {name: self.random(results[name], case.dtype) for name in used}
        self._expected: Tensors = {}
        self._expected_from: Tensor | None = None

        read = sum(tensor.nbytes for tensor in self.given.values())
        elements = sum(map(math.prod, results.values()))
        written = elements * next(iter(self.given.values())).element_size()
        self.bytes_moved = read + written
        if self.backward:
            self.bytes_moved += sum(tensor.nbytes for name, tensor in self.given.items() if name not in self.constants)
        storages = sum(tensor.untyped_storage().nbytes() for tensor in self.given.values())
        self.bytes_held = storages + 2 * written + 4 * elements

    @abc.abstractmethod
    def operands(self) -> Tensors: ...

    @abc.abstractmethod
    def keywords(self, rows: slice) -> dict[str, Any]:
        """Returns the other arguments of `eager` and `ours`, for those rows of each sample."""

    def first_token(self, name: str) -> int:
        """Returns the result's row at which an operand's tokens start."""
        return 0

    def stored(self, results: Tensors) -> Tensor | None:
        """Returns a rounded result that the other results depend on, if any. The oracle gets it as `stored`."""
        return None

    def other_peers(self) -> dict[str, Callable[..., Tensors]]:
        return {}

    def _runner(
        self, function: Callable[..., Tensors], given: Tensors, incoming: Tensors, rows: slice | None = None
    ) -> Callable[[], Tensors]:
        """For a backward, forward runs once, here."""
        forward = functools.partial(function, **given, **self.keywords(rows or slice(0, self.tokens)))
        if not self.backward:
            return forward
        results = forward()
        outputs, seeds = [results[name] for name in incoming], list(incoming.values())
        leaves = {name: tensor for name, tensor in given.items() if tensor.requires_grad}

        def backward() -> Tensors:
            gradients = torch.autograd.grad(outputs, [*leaves.values()], seeds, retain_graph=True, allow_unused=True)
            return {
                f"d_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True) if gradient is not None
            }

        return backward

    @functools.cached_property
    def _run(self) -> Callable[[], Tensors]:
        return self._runner(self.ours, self.given, self.incoming)

    def run(self) -> Tensors:
        return self._run()

    def _peer(self, function: Callable[..., Tensors]) -> Callable[[], object]:
        with torch_internals.repeatable_backward():
            run = self._runner(function, self.given, self.incoming)
            run()
        return run

    def peers(self) -> Peers:
        functions = {"eager": self.eager, "compile": torch.compile(self.eager, dynamic=False), **self.other_peers()}
        return {name: functools.partial(self._peer, function) for name, function in functions.items()}

    def _part(self, name: str, tensor: Tensor, rows: slice) -> Tensor:
        """Returns a view of what an operand, a result or a gradient has of those rows."""
        if not _is_per_token(tensor) or rows == slice(0, self.tokens):
            return tensor
        first = self.first_token(name.removeprefix("d_"))
        return tensor[:, max(0, rows.start - first) : max(0, rows.stop - first)]

    def _oracle(self, stored: Tensor | None, rows: slice) -> Tensors:
        """Returns the results for those rows of each sample alone."""

        def exact_rows(tensors: Tensors) -> Tensors:
            return {
                name: self.exact(self._part(name, tensor, rows)).requires_grad_(tensor.requires_grad)
                for name, tensor in tensors.items()
            }

        given = exact_rows(self.given | ({} if stored is None else {"stored": stored}))
        return self._runner(self.eager, given, exact_rows(self.incoming), rows)()

    def _pieces(self) -> list[slice]:
        """Cuts up the rows, so that float64 needs little memory."""
        piece_elements = 2**18 if self.oracle_device.type == "cpu" else 2**25  # a CPU is quickest within its caches
        pieces = min(self.tokens, max(1, self.case.elements // piece_elements))
        if any(shape[1] == 1 for shape in self.case.shapes):  # such a stream cannot be told from a broadcast operand
            pieces = 1
        return [slice(piece * self.tokens // pieces, (piece + 1) * self.tokens // pieces) for piece in range(pieces)]

    def _whole_oracle(self, results: Tensors, stored: Tensor | None) -> Tensors:
        """A large result is kept in float32, whose rounding is small beside the standard's limits."""
        pieces = self._pieces()
        if len(pieces) == 1:
            return self._oracle(stored, pieces[0])
        whole = {}
        for name, result in results.items():
            dtype = torch.float32 if _is_per_token(result) else torch.float64
            whole[name] = torch.zeros(result.shape, dtype=dtype, device=self.oracle_device)
        for rows in pieces:
            for name, oracle in self._oracle(stored, rows).items():
                if _is_per_token(whole[name]):
                    self._part(name, whole[name], rows).copy_(oracle)
                else:
                    whole[name] += oracle
        return whole

    def _judge(self, results: Tensors, stored: Tensor | None) -> list[accuracy.Verdict]:
        """A result gets the verdict of its worst piece."""
        same_sum = stored is None or (self._expected_from is not None and torch.equal(stored, self._expected_from))
        if not (self._expected and same_sum):
            self._expected, self._expected_from = self._whole_oracle(results, stored), stored
        limit = accuracy.FLOAT32_GRADIENT_LIMIT if self.backward else accuracy.FLOAT32_LIMIT
        verdicts = []
        for name, result in results.items():
            pieces = self._pieces() if _is_per_token(result) else [slice(0, self.tokens)]
            parts = ((self._part(name, result, rows), self._part(name, self._expected[name], rows)) for rows in pieces)
            verdicts.append(accuracy.worst(accuracy.judge(name, got, oracle.double(), limit) for got, oracle in parts))
        return verdicts

    def verdicts(self, with_eager: bool = False) -> list[accuracy.Verdict]:
        results = self.run()
        stored = self.stored(results)
        verdicts = self._judge(results, stored)
        if not with_eager:
            return verdicts
        oracle = self._oracle(stored, slice(0, self.tokens))
        theirs = self._runner(self.eager, self.given, self.incoming)()
        errors = [accuracy.relative_error(theirs[name].to(self.oracle_device), oracle[name]) for name in results]
        return [verdict._replace(eager_error=error) for verdict, error in zip(verdicts, errors, strict=True)]


class RowFamily(Family):
    kind = "rows"
    recorded_rank = 3
    compiles_quickly = True

    def resized(self, case: Case, batch: int, tokens: int) -> Case:
        """Keeps the widths, and with them the tiles. The streams keep their shares of the tokens."""
        before = self.reported_shape(case)[1]
        shapes = tuple((batch, max(1, seq * tokens // before), *widths) for _, seq, *widths in case.shapes)
        return dataclasses.replace(case, shapes=shapes)

    def cut_for_cpu(self, case: Case) -> Case:
        batch, tokens, *widths = self.reported_shape(case)
        return self.resized(case, batch, min(tokens, _CPU_ELEMENTS // (batch * math.prod(widths))))

    def scaled_down(self, case: Case) -> Case:
        batch, tokens, *_ = self.reported_shape(case)
        return self.resized(case, min(batch, 2), min(tokens, 16))

    def reported_shape(self, case: Case) -> list[int]:
        batch, _, *widths = case.shapes[0]
        return [batch, sum(shape[1] for shape in case.shapes), *widths]

    def describe_shape(self, shape: Sequence[int]) -> str:
        return "x".join(map(str, shape))

    def elements_of(self, shape: Sequence[int]) -> int:
        return math.prod(shape)

    def is_quick(self, case: Case) -> bool:
        return case.workload == self.first_workloads[0]

    def slow_peers(self, op: str) -> set[str]:
        return set() if self.headline(op) else {"compile"}

    def as_recorded(self, case: Case, call: Call) -> list[Case]:
        """A forward's record stands for its whole backward too. A record with `frozen` is of a backward alone."""
        if "frozen" not in call:
            return with_backward([case])
        constants = getattr(self.trial_type(case.op), "constants", ())
        names = [name for name, _ in case.operands if name not in constants]
        frozen = names_in(call, "frozen", names)
        if len(frozen) == len(names):
            raise ValueError("it is a backward with nothing to compute")
        return [dataclasses.replace(case.having("backward"), frozen=frozen)]
