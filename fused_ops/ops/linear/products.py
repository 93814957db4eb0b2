"""The matrix products of linear layers that share an input, forward and backward.

Each product adds into the result of the one before it, so no pass scales, adds or casts a stream. The adapters' thin
products come first, since a product that starts a result need not read it.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops.ops.dequantize.functions import CODED, decoded


class Operands(NamedTuple):
    """Holds the tensors of the layers, or their gradients, or whether each of those is wanted."""

    x: Any  # [T, K], in the dtype of the products
    # For each layer
    weights: Sequence[Any]
    weight_scales: Sequence[Any]
    biases: Sequence[Any]
    # For each adapter. It has either a `down`, which it applies to x, or a `low`, which is of low rank already.
    downs: Sequence[Any]
    lows: Sequence[Any]
    ups: Sequence[Any]

    def flat(self) -> list[Any]:
        return [self.x, *itertools.chain(*self[1:])]

    def like(self, flat: Sequence[Any]) -> "Operands":
        """Returns other values, arranged as these are."""
        values = iter(flat)
        return Operands(next(values), *[list(itertools.islice(values, len(field))) for field in self[1:]])


class Settings(NamedTuple):
    blocks: Sequence[int]  # the rows and columns of each layer's blocks of scales, or two zeros
    owners: Sequence[int]  # each adapter's layer
    scales: Sequence[float]  # of the adapters


def _added(total: Tensor | None, left: Tensor, right: Tensor, scale: float = 1.0) -> Tensor:
    """Returns `total + scale * left @ right`, in the memory of `total` if there is one."""
    if total is not None:
        return total.addmm_(left, right, alpha=scale)
    return left @ right if scale == 1 else torch.addmm(left.new_zeros(()), left, right, beta=0, alpha=scale)


def _dense_weight(operands: Operands, settings: Settings, layer: int) -> Tensor:
    weight, block = operands.weights[layer], settings.blocks[2 * layer : 2 * layer + 2]
    if weight.dtype not in CODED:
        return weight.to(operands.x.dtype)
    return decoded(weight, operands.weight_scales[layer], operands.x.dtype, block if block[0] else None)


def _joined(downs: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor | None:
    """Returns all the adapters' `down` as one matrix, so that x is read once for them."""
    given = [down for down in downs if down is not None]
    if not given:
        return None
    return (given[0] if len(given) == 1 else torch.cat(given)).to(dtype)


def _columns(operands: Operands) -> list[slice]:
    """Returns each adapter's place among the joined ones."""
    ends = [0, *itertools.accumulate(0 if down is None else down.shape[0] for down in operands.downs)]
    return [slice(start, stop) for start, stop in itertools.pairwise(ends)]


def _lows(operands: Operands, projected: Tensor) -> list[Tensor]:
    places = zip(operands.lows, _columns(operands), strict=True)
    return [projected[:, columns] if low is None else low for low, columns in places]


def project(x: Tensor, downs: Sequence[Tensor | None]) -> Tensor:
    """Returns x times every adapter's `down`, side by side."""
    joined = _joined(downs, x.dtype)
    return x.new_empty((x.shape[0], 0)) if joined is None else x @ joined.t()


def results(operands: Operands, settings: Settings, projected: Tensor, layers: Sequence[int]) -> list[Tensor]:
    """Returns the results of those layers."""
    x, lows, found = operands.x, _lows(operands, projected), []
    for layer in layers:
        terms = [
            (lows[number], operands.ups[number].to(x.dtype), settings.scales[number])
            for number, owner in enumerate(settings.owners)
            if owner == layer
        ]
        terms.append((x, _dense_weight(operands, settings, layer), 1.0))
        total, bias = None, operands.biases[layer]
        for left, right, scale in terms:
            if total is None and bias is not None:
                total = torch.addmm(bias.to(x.dtype), left, right.t(), alpha=scale)
            else:
                total = _added(total, left, right.t(), scale)
        assert total is not None
        found.append(total)
    return found


def gradients(
    operands: Operands, settings: Settings, projected: Tensor, d_results: Sequence[Tensor | None], wanted: Operands
) -> Operands:
    """Returns the wanted gradients, in x's dtype. A layer whose result has no gradient gives none.

    `operands.x` need only have its dtype, unless a weight's or a `down`'s gradient is wanted.
    """
    x, lows, columns = operands.x, _lows(operands, projected), _columns(operands)
    found: Any = operands.like([None] * len(operands.flat()))
    needs_d_projected = wanted.x or any(wanted.downs)
    d_parts = []
    for number, (layer, scale) in enumerate(zip(settings.owners, settings.scales, strict=True)):
        d_result, has_a_down, d_low = d_results[layer], operands.downs[number] is not None, None
        if d_result is not None and wanted.ups[number]:
            found.ups[number] = _added(None, d_result.t(), lows[number], scale)
        if d_result is not None and (needs_d_projected if has_a_down else wanted.lows[number]):
            d_low = _added(None, d_result, operands.ups[number].to(x.dtype), scale)
        if not has_a_down:
            found.lows[number] = d_low
        elif needs_d_projected:
            d_parts.append(torch.zeros_like(lows[number]) if d_low is None else d_low)

    d_x, downs = None, _joined(operands.downs, x.dtype) if wanted.x else None
    if d_parts:
        d_projected = d_parts[0] if len(d_parts) == 1 else torch.cat(d_parts, 1)
        d_downs = d_projected.t() @ x if any(wanted.downs) else None
        for number, layer in enumerate(settings.owners):
            if d_downs is not None and wanted.downs[number] and d_results[layer] is not None:
                # A copy where several share it, so that no two gradients are views of one tensor.
                found.downs[number] = d_downs if len(d_parts) == 1 else d_downs[columns[number]].clone()
        d_x = None if downs is None else d_projected @ downs

    for layer, d_result in enumerate(d_results):
        if d_result is not None and wanted.x:
            d_x = _added(d_x, d_result, _dense_weight(operands, settings, layer))
        if d_result is not None and wanted.weights[layer]:
            found.weights[layer] = d_result.t() @ x
        if d_result is not None and wanted.biases[layer]:
            found.biases[layer] = d_result.sum(0)
    return found._replace(x=d_x)
