"""Trials of the row operators."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from fused_ops_autotune.cases import accuracy
from fused_ops_autotune.cases.base import Case, Peers, Trial
from torch import Tensor

import fused_ops
from fused_ops.ops.rows.column_sums import COLUMN_SUMS
from fused_ops.ops.rows.operators import GATED_RESIDUAL, OPERATORS
from fused_ops.runtime.specs import AnyKernel

_Results = dict[str, Tensor]


def eager(op: str, **given: Tensor) -> _Results:
    """The expression that a model would have, on operands that broadcast against x."""
    x, results = given["x"], {}
    if "residual" in given:
        x = given["residual"] + (given["gate"] * x if "gate" in given else x)
        if "stored" in given:  # the oracle normalises the sum as it was stored
            results["new_residual"], x = x, x + (given["stored"] - x).detach()
        else:
            results["new_residual"] = x = x.to(given["residual"].dtype)
        if op == "gated_residual":
            return results
    dtype = x.dtype
    weight, bias = (given[name].to(dtype) if name in given else None for name in ("weight", "bias"))
    if op in ("ada_layer_norm", "gated_residual_ada_layer_norm"):
        x = F.layer_norm(x, x.shape[-1:], weight, bias, 1e-5)
    elif op in ("ada_rms_norm", "gated_residual_ada_rms_norm"):
        x = F.rms_norm(x, x.shape[-1:], weight, 1e-6)
    if "scale" in given:
        x = x * (1 + given["scale"])
    if "shift" in given:
        x = x + given["shift"]
    return {"out": x.to(dtype), **results}


def ours(op: str, **given: Tensor) -> _Results:
    operator = OPERATORS[op]
    absent = {operator.labels[name]: None for name in operator.arguments}
    results = getattr(fused_ops, op)(**absent | given)
    if isinstance(results, Tensor):
        return {"new_residual" if op == "gated_residual" else "out": results}
    return dict(zip(("out", "new_residual"), results, strict=True))


def _liger(op: str, x: Tensor, scale: Tensor, shift: Tensor, **affine: Tensor) -> _Results:
    """Its LayerNorm has no modulation, so it does less work than we do."""
    from liger_kernel.transformers import functional

    if op == "ada_rms_norm":
        operands = x, affine.get("weight"), scale[:, 0], shift[:, 0]
        return {"out": functional.liger_modulated_rms_norm(*operands, in_place=False)}
    return {"out": functional.liger_layer_norm(x, scale[0, 0].to(x.dtype), shift[0, 0].to(x.dtype), 1e-5)}


def _mindiesd(op: str, x: Tensor, scale: Tensor, shift: Tensor, **affine: Tensor) -> _Results:
    importlib.import_module("mindiesd")
    results = torch.ops.mindiesd.adaln_v2(x, scale, shift, affine.get("weight"), affine.get("bias"), 1e-5)
    return {"out": results[0]}


def _is_per_token(tensor: Tensor) -> bool:
    return tensor.dim() == 3 and tensor.shape[1] > 1


class RowTrial(Trial):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.backward = "backward" in case.options
        self.given = {name: self._operand(name, *form.split()) for name, form in case.operands}
        for name, tensor in self.given.items():
            frozen = name in case.frozen or ("frozen" in case.options and name not in ("x", "residual"))
            tensor.requires_grad_(self.backward and not frozen)
        names = [] if case.op == "gated_residual" else ["out"]
        if "residual" in self.given:
            names.append("new_residual")
        used = [name for name in names if self.backward and name not in case.unused]
        self.incoming = {name: self.random(case.shapes[0], case.dtype) for name in used}
        self._expected: _Results = {}
        self._expected_from: Tensor | None = None  # the stored sum that the oracle normalised

        sizes = {name: tensor.nbytes for name, tensor in self.given.items()}
        stream = sizes["residual" if "residual" in sizes else "x"]
        self.bytes_moved = sum(sizes.values()) + stream * len(names)
        if self.backward:
            unread = sizes.get("shift", 0) + (sizes["x"] if "residual" in sizes and "gate" not in sizes else 0)
            passed_through = 2 * stream if case.op == "gated_residual" else 0
            self.bytes_moved += sum(sizes.values()) - unread - passed_through
        storages = sum(tensor.untyped_storage().nbytes() for tensor in self.given.values())
        self.bytes_held = storages + (2 * stream + 4 * case.elements) * len(names)

    @staticmethod
    def covers(case: Case) -> list[AnyKernel]:
        if "backward" not in case.options:
            return [OPERATORS[case.op].forward_kernel]
        operator = GATED_RESIDUAL if "out" in case.unused else OPERATORS[case.op]
        if all(name in ("x", "residual") or "per-token" in form for name, form in case.operands):
            return [operator.backward_kernel]
        return [operator.backward_kernel, COLUMN_SUMS]

    def _operand(self, name: str, dtype: str, layout: str = "") -> Tensor:
        batch, seq, width = self.case.shapes[0]
        if name in ("weight", "bias") or layout == "shared":
            return self.random((width,), dtype)
        if layout == "per-position":
            return self.random((1, seq, width), dtype)
        if name not in ("x", "residual"):  # a chunk of one projection, as in the models
            return self.random((batch, seq if layout == "per-token" else 1, 6, width), dtype)[:, :, 1]
        if layout == "transposed":
            return self.random((batch, width, seq), dtype).transpose(1, 2)
        return self.random((batch, seq, width), dtype)

    def _runner(self, function: Callable[..., _Results], given: _Results, incoming: _Results) -> Callable[[], _Results]:
        """For a backward, forward runs once, here."""
        if not self.backward:
            return functools.partial(function, self.case.op, **given)
        results = function(self.case.op, **given)
        outputs, seeds = [results[name] for name in incoming], list(incoming.values())
        leaves = {name: tensor for name, tensor in given.items() if tensor.requires_grad}

        def backward() -> _Results:
            gradients = torch.autograd.grad(outputs, [*leaves.values()], seeds, retain_graph=True, allow_unused=True)
            return {
                f"d_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True) if gradient is not None
            }

        return backward

    @functools.cached_property
    def _run(self) -> Callable[[], _Results]:
        return self._runner(ours, self.given, self.incoming)

    def run(self) -> _Results:
        return self._run()

    def _peer(self, function: Callable[..., _Results]) -> Callable[[], object]:
        # A compiled backward may otherwise reuse its saved tensors' memory, and so run only once.
        with torch._functorch.config.patch(donated_buffer=False):
            run = self._runner(function, self.given, self.incoming)
            run()
        return run

    def peers(self) -> Peers:
        functions: dict[str, Any] = {"eager": eager, "compile": torch.compile(eager, dynamic=False)}
        is_plain_norm = self.case.op in ("ada_layer_norm", "ada_rms_norm")
        if self.device.type == "cuda" and is_plain_norm and importlib.util.find_spec("liger_kernel"):
            functions["liger"] = _liger
        is_adaln = self.case.op == "ada_layer_norm" and not self.backward
        if self.device.type == "npu" and is_adaln and importlib.util.find_spec("mindiesd"):
            functions["mindiesd"] = _mindiesd
        return {name: functools.partial(self._peer, function) for name, function in functions.items()}

    def _oracle(self, stored: Tensor | None, rows: slice) -> _Results:
        """Of those rows of each sample alone."""

        def exact_rows(tensor: Tensor) -> Tensor:
            return self.exact(tensor[:, rows] if _is_per_token(tensor) else tensor)

        given = {name: exact_rows(t).requires_grad_(t.requires_grad) for name, t in self.given.items()}
        extra = {} if stored is None else {"stored": exact_rows(stored)}
        return self._runner(eager, given | extra, {name: exact_rows(seed) for name, seed in self.incoming.items()})()

    def _pieces(self) -> list[slice]:
        """Of the rows, so that float64 needs little memory."""
        seq = self.case.shapes[0][1]
        piece_elements = 2**18 if self.oracle_device.type == "cpu" else 2**25  # a CPU is quickest within its caches
        pieces = min(seq, max(1, self.case.elements // piece_elements))
        return [slice(piece * seq // pieces, (piece + 1) * seq // pieces) for piece in range(pieces)]

    def _whole_oracle(self, results: _Results, stored: Tensor | None) -> _Results:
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
                    whole[name][:, rows] = oracle
                else:
                    whole[name] += oracle
        return whole

    def _judge(self, results: _Results, stored: Tensor | None) -> list[accuracy.Verdict]:
        """A result gets its worst piece's verdict."""
        same_sum = stored is None or (self._expected_from is not None and torch.equal(stored, self._expected_from))
        if not (self._expected and same_sum):
            self._expected, self._expected_from = self._whole_oracle(results, stored), stored
        limit = accuracy.FLOAT32_GRADIENT_LIMIT if self.backward else accuracy.FLOAT32_LIMIT
        verdicts = []
        for name, result in results.items():
            parts = [(slice(None), rows) for rows in self._pieces()] if _is_per_token(result) else [(slice(None),)]
            oracle = self._expected[name]
            verdicts.append(accuracy.worst(accuracy.judge(name, result[p], oracle[p].double(), limit) for p in parts))
        return verdicts

    def verdicts(self, with_eager: bool = False) -> list[accuracy.Verdict]:
        results, stored = self.run(), None
        if "residual" in self.given:
            with torch.no_grad():
                stored = (ours(self.case.op, **self.given) if self.backward else results)["new_residual"]
        verdicts = self._judge(results, stored)
        if not with_eager:
            return verdicts
        oracle, theirs = self._oracle(stored, slice(None)), self._runner(eager, self.given, self.incoming)()
        errors = [accuracy.relative_error(theirs[name].to(self.oracle_device), oracle[name]) for name in results]
        return [verdict._replace(eager_error=error) for verdict, error in zip(verdicts, errors, strict=True)]
