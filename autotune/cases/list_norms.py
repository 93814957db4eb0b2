"""Trials of `foreach_norm` and `clip_grad_norm_`."""

import functools

import torch
from fused_ops_autotune.cases import accuracy
from fused_ops_autotune.cases.base import Case, ListTrial, Peers
from fused_ops_autotune.cases.sampling import Sample
from torch import Tensor

import fused_ops
from fused_ops.ops.foreach.functions import MUL_
from fused_ops.ops.list_norms.configs import CHUNK_SQUARES, TENSOR_NORMS, TOTAL_SQUARES
from fused_ops.runtime.specs import AnyKernel


class NormTrial(ListTrial):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.tensors = [self.random(shape, case.dtype) for shape in case.shapes]
        self.bytes_moved = self.bytes_held = sum(tensor.nbytes for tensor in self.tensors)

    @staticmethod
    def covers(case: Case) -> list[AnyKernel]:
        return [CHUNK_SQUARES, TENSOR_NORMS]

    def run(self) -> Tensor:
        return fused_ops.foreach_norm(self.tensors)

    def _eager(self) -> Tensor:
        return torch.stack([torch.linalg.vector_norm(tensor) for tensor in self.tensors])

    def peers(self) -> Peers:
        return {
            "eager": lambda: self._eager,
            "compile": lambda: torch.compile(self._eager, dynamic=False),
            "native": lambda: functools.partial(torch._foreach_norm, self.tensors),
        }

    @functools.cached_property
    def _oracle(self) -> Tensor:
        return torch.stack([torch.linalg.vector_norm(self.exact(tensor)) for tensor in self.tensors])

    def verdicts(self, with_eager: bool = False) -> list[accuracy.Verdict]:
        verdict = accuracy.judge("norms", self.run(), self._oracle)
        if with_eager:
            theirs = self._eager().to(self.oracle_device)
            verdict = verdict._replace(eager_error=accuracy.relative_error(theirs, self._oracle))
        return [verdict]


class ClipTrial(ListTrial):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.grads = [self.random(shape, case.dtype) for shape in case.shapes]
        self.params = [grad.detach() for grad in self.grads]  # whose values are never read
        for param, grad in zip(self.params, self.grads, strict=True):
            param.grad = grad
        self.max_norm = case.elements**0.5 / 3
        size = sum(grad.nbytes for grad in self.grads)
        self.bytes_moved, self.bytes_held = 3 * size, 2 * size

    @staticmethod
    def covers(case: Case) -> list[AnyKernel]:
        return [CHUNK_SQUARES, TOTAL_SQUARES, MUL_.formula.kernel]

    def run(self) -> Tensor:
        return fused_ops.clip_grad_norm_(self.params, self.max_norm)

    def peers(self) -> Peers:
        clip = functools.partial(torch.nn.utils.clip_grad_norm_, self.params, self.max_norm)
        return {
            "eager": lambda: functools.partial(clip, foreach=False),
            "compile": lambda: torch.compile(clip),
            "native": lambda: functools.partial(clip, foreach=True),
        }

    @functools.cached_property
    def _start(self) -> list[Tensor]:
        """Returns whole tensors, since the norm depends on every element."""
        return [grad.clone() for grad in self.grads]

    def _rewind(self) -> None:
        for grad, start in zip(self.grads, self._start, strict=True):
            grad.copy_(start)

    @functools.cached_property
    def _oracle(self) -> tuple[Tensor, Tensor]:
        """Returns the norm, and the judged elements."""
        norm = torch.stack([self.exact(grad).norm() for grad in self._start]).norm()
        judged = self.exact(torch.cat(Sample(self.case, self._start).views))
        return norm, judged * (self.max_norm / (norm + 1e-6)).clamp(max=1)

    def _judge(self, norm: Tensor) -> list[accuracy.Verdict]:
        exact_norm, clipped = self._oracle
        one_rounding = accuracy.FLOAT32_LIMIT + torch.finfo(norm.dtype).eps / 2
        return [
            accuracy.judge("norm", norm.float(), exact_norm, one_rounding),
            accuracy.judge("grads", torch.cat(Sample(self.case, self.grads).views), clipped),
        ]

    def verdicts(self, with_eager: bool = False) -> list[accuracy.Verdict]:
        self._rewind()
        verdicts = self._judge(self.run())
        if not with_eager:
            return verdicts
        self._rewind()
        theirs = self._judge(torch.nn.utils.clip_grad_norm_(self.params, self.max_norm))
        return [ours._replace(eager_error=eager.error) for ours, eager in zip(verdicts, theirs, strict=True)]
