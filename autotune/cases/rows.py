"""What a family of row operators holds, and the one trial that runs all such families.

A shape starts with B and S. An operand that has tokens has them along its second dimension.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from fused_ops_autotune.cases import accuracy
from fused_ops_autotune.cases.base import DTYPES, Case, Peers, Trial, with_backward
from fused_ops_autotune.cases.family import Call, Family, names_in
from torch import Tensor

import fused_ops
from fused_ops import torch_internals

Shape = tuple[int, ...]
Tensors = dict[str, Tensor]
Arguments = dict[str, Any]  # of a public function, by keyword
Function = Callable[..., Tensor | tuple[Tensor, ...]]
Random = Callable[[Sequence[int], str], Tensor]  # makes a tensor of that shape and dtype
RmsNorm = Callable[[Tensor, Tensor | None, float], Tensor]  # takes x, a weight and eps. A peer may bring its own


class Oracle(NamedTuple):
    """Holds the expression that a model would have. Given float64 it is the oracle, and otherwise the peer `eager`."""

    function: Function  # with the arguments and the results of the public function
    results: tuple[str, ...] = ("out",)
    stored: str | None = None  # a result whose rounded value the others depend on. `function` then takes it as `stored`


def plain_rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], None if weight is None else weight.to(x.dtype), eps)


@functools.lru_cache(maxsize=8)
def _filled(value: float, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((width,), value, dtype=dtype, device=device)


def vector_for(x: Tensor, given: Tensor | None, neutral: float) -> Tensor:
    """Returns a weight or a bias in x's dtype, for a peer that needs one. A missing one is made only once."""
    return _filled(neutral, x.shape[-1], x.dtype, x.device) if given is None else given.to(x.dtype)


def joined_shape(case: Case) -> Shape:
    """Returns the shape of the case's streams, joined along their tokens."""
    batch, _, *widths = case.shapes[0]
    return batch, sum(shape[1] for shape in case.shapes), *widths


def own_kernel(case: Case) -> list[str]:
    return [f"{case.op}_backward" if "backward" in case.options else f"{case.op}_forward"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowFamily(Family):
    kind: ClassVar[str] = "rows"

    # By the public function's name: the expression that a model would have, with that function's arguments. It is also
    # the peer `eager`.
    oracles: Mapping[str, Oracle]
    workloads: Mapping[str, Shape]  # by the model's name
    # Takes a label, a shape, a dtype, and whether to include the operators and options that such a model does not use.
    cases_at: Callable[[str, Shape, str, bool], list[Case]]
    operands: Callable[[Case, Random], Tensors]  # makes a case's tensors
    # Makes a call's arguments from the operands, which hold only those tokens of each sample.
    arguments: Callable[[Case, Tensors, slice], Arguments] = lambda case, operands, tokens: dict(operands)
    kernels: Callable[[Case], list[str]] = own_kernel  # that a case is there to check and tune
    rank: int = 3  # of a shape
    result_shape: Callable[[Case], Shape] = joined_shape
    streams: tuple[str, ...] = ("x",)  # the operands that keep their gradients in a "frozen" case
    constants: tuple[str, ...] = ()  # the operands that never have a gradient
    first_tokens: Callable[[Case], Mapping[str, int]] = lambda case: {}  # of the operands that start after the result
    # What backward need not move, of reading every operand and result once and writing every gradient.
    bytes_spared: Callable[[Case, Tensors], int] = lambda case, operands: 0
    other_peers: Callable[[Case, torch.device], Mapping[str, Function]] = lambda case, device: {}

    @property
    def ops(self) -> Collection[str]:
        return self.oracles.keys()


def as_recorded(case: Case, call: Call, constants: Collection[str] = ()) -> list[Case]:
    """A forward's record stands for its whole backward too. A record with `frozen` is of a backward alone."""
    if "frozen" not in call:
        return with_backward([case])
    names = [name for name, _ in case.operands if name not in constants]
    frozen = names_in(call, "frozen", names)
    if len(frozen) == len(names):
        raise ValueError("it is a backward with nothing to compute")
    return [dataclasses.replace(case.having("backward"), frozen=frozen)]


def unrounded(arguments: Arguments) -> Arguments:
    """Asks for float64 wherever an argument names a dtype, so that an oracle does not round its result."""
    return {name: torch.float64 if isinstance(value, torch.dtype) else value for name, value in arguments.items()}


def _is_per_token(tensor: Tensor) -> bool:
    return tensor.dim() >= 3 and tensor.shape[1] > 1


def _transposed(tensor: Tensor) -> Tensor:
    """Returns the same values, with the tokens and the next dimension swapped in memory. A matrix has no batch."""
    dims = (0, 1) if tensor.dim() == 2 else (1, 2)
    return tensor.transpose(*dims).contiguous().transpose(*dims)


class RowTrial(Trial):
    def __init__(self, family: RowFamily, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.family, self.oracle = family, family.oracles[case.op]
        self.function: Function = getattr(fused_ops, case.op)  # the sweep puts other interfaces in its place
        self.backward = "backward" in case.options
        self.tokens = joined_shape(case)[1]
        self.given = family.operands(case, self.random)
        if "transposed" in case.options:
            self.given |= {name: _transposed(self.given[name]) for name in family.streams if name in self.given}
        frozen = {*case.frozen, *family.constants}
        if "frozen" in case.options:
            frozen |= self.given.keys() - family.streams
        for name, tensor in self.given.items():
            tensor.requires_grad_(self.backward and name not in frozen)
        result_shape = family.result_shape(case)
        used = [name for name in self.oracle.results if self.backward and name not in case.unused]
        self.incoming = {name: self.random(result_shape, case.dtype) for name in used}
        self._expected: Tensors = {}
        self._expected_from: Tensor | None = None

        read = sum(tensor.nbytes for tensor in self.given.values())
        elements = len(self.oracle.results) * math.prod(result_shape)
        written = elements * DTYPES[case.dtype].itemsize
        self.bytes_moved = read + written
        if self.backward:
            gradients = sum(tensor.nbytes for name, tensor in self.given.items() if name not in family.constants)
            self.bytes_moved += gradients - family.bytes_spared(case, self.given)
        storages = sum(tensor.untyped_storage().nbytes() for tensor in self.given.values())
        self.bytes_held = storages + 2 * written + 4 * elements

    def arguments(self) -> Arguments:
        return self.family.arguments(self.case, self.given, slice(0, self.tokens))

    def _named(self, results: Tensor | tuple[Tensor, ...]) -> Tensors:
        return dict(zip(self.oracle.results, results if isinstance(results, tuple) else [results], strict=True))

    def _runner(
        self, function: Function, arguments: Arguments, given: Tensors, incoming: Tensors
    ) -> Callable[[], Tensors]:
        """Returns a function that runs the case's pass. For a backward, forward runs once, here."""

        def forward() -> Tensors:
            return self._named(function(**arguments))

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

    def _whole_runner(self, function: Function) -> Callable[[], Tensors]:
        return self._runner(function, self.arguments(), self.given, self.incoming)

    @functools.cached_property
    def _run(self) -> Callable[[], Tensors]:
        return self._whole_runner(self.function)

    def run(self) -> Tensors:
        return self._run()

    def _peer(self, function: Function) -> Callable[[], object]:
        with torch_internals.repeatable_backward():
            run = self._whole_runner(function)
            run()
        return run

    def peer_functions(self) -> dict[str, Function]:
        return {
            "eager": self.oracle.function,
            "compile": torch.compile(self.oracle.function, dynamic=False),
            **self.family.other_peers(self.case, self.device),
        }

    def peers(self) -> Peers:
        return {name: functools.partial(self._peer, function) for name, function in self.peer_functions().items()}

    def both_passes(self, function: Function) -> Callable[[], object]:
        """Returns a call of forward, and then of backward if the case has it. It adds little to a tiny call's time."""
        forward = functools.partial(function, **self.arguments())
        if not self.backward:
            return forward
        leaves, seeds = [tensor for tensor in self.given.values() if tensor.requires_grad], [*self.incoming.values()]
        return lambda: torch.autograd.grad(forward(), leaves, seeds)

    def _part(self, name: str, tensor: Tensor, rows: slice) -> Tensor:
        """Returns a view of what an operand, a result or a gradient has of those rows."""
        if not _is_per_token(tensor) or rows == slice(0, self.tokens):
            return tensor
        first = self.family.first_tokens(self.case).get(name.removeprefix("d_"), 0)
        return tensor[:, max(0, rows.start - first) : max(0, rows.stop - first)]

    def _oracle(self, stored: Tensor | None, rows: slice) -> Tensors:
        """Returns the results for those rows of each sample alone."""

        def exact_rows(tensors: Tensors) -> Tensors:
            return {
                name: self.exact(self._part(name, tensor, rows)).requires_grad_(tensor.requires_grad)
                for name, tensor in tensors.items()
            }

        given = exact_rows(self.given)
        arguments = unrounded(self.family.arguments(self.case, given, rows))
        if stored is not None:
            arguments |= exact_rows({"stored": stored})
        return self._runner(self.oracle.function, arguments, given, exact_rows(self.incoming))()

    def _stored(self, results: Tensors) -> Tensor | None:
        if self.oracle.stored is None:
            return None
        if self.backward:
            with torch.no_grad():
                results = self._named(getattr(fused_ops, self.case.op)(**self.arguments()))
        return results[self.oracle.stored]

    def _pieces(self) -> list[slice]:
        """Cuts up the rows, so that float64 needs little memory."""
        piece_elements = 2**18 if self.oracle_device.type == "cpu" else 2**25  # a CPU is quickest within its caches
        pieces = min(self.tokens, max(1, self.case.elements // piece_elements))
        if any(shape[1] == 1 for shape in self.case.shapes):  # such a stream cannot be told from a broadcast operand
            pieces = 1
        if not any(map(_is_per_token, self.given.values())):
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
        stored = self._stored(results)
        verdicts = self._judge(results, stored)
        if not with_eager:
            return verdicts
        oracle = self._oracle(stored, slice(0, self.tokens))
        theirs = self._whole_runner(self.oracle.function)()
        errors = [accuracy.relative_error(theirs[name].to(self.oracle_device), oracle[name]) for name in results]
        return [verdict._replace(eager_error=error) for verdict, error in zip(verdicts, errors, strict=True)]
