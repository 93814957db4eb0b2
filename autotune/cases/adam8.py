"""Trials of the Adam kernel with 8-bit moments. The oracle steps the moments that the codes stand for."""

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from fused_ops_autotune.cases import accuracy
from fused_ops_autotune.cases.adam import AdamTrial
from fused_ops_autotune.cases.base import Case, Peers
from fused_ops_autotune.cases.sampling import Sample, judged_blocks
from torch import Tensor
from torch.optim import Optimizer

import fused_ops
from fused_ops.optim.adam.coded_state import block_order_of
from fused_ops.optim.adam.configs import CODED_UPDATE, UPDATE
from fused_ops.optim.adam.moment_codes import BLOCK_SIZE, SCALE_LISTS, STATE_KEYS
from fused_ops.runtime.specs import AnyKernel

_MOMENTS = ("exp_avgs", "exp_avg_sqs")
_WIDEST_SPACING = 2**18  # of the trial's blocks: neighbouring codes of v are at most a 32nd apart
# Scales that make moments of about the size of the gradients
_SCALE_RANGES = {"units": (2.0**-15, 2.0**-14), "tops": (1, 2), "spacings": (_WIDEST_SPACING / 2, _WIDEST_SPACING)}
# Package -> the module with its AdamW8bit
PEERS = {"torchao": "torchao.optim", "bitsandbytes": "bitsandbytes.optim"}


def decoded(m_codes: Tensor, v_codes: Tensor, units: Tensor, tops: Tensor, spacings: Tensor) -> tuple[Tensor, Tensor]:
    """Returns m and v in float64, given the scales of each element's block."""
    bits = tops.view(torch.int32) - (v_codes.int() + 128) * spacings.int()
    v, code = bits.view(torch.float32).double(), m_codes.double()
    return code * code.abs() * units * torch.exp2((v.log2() / 2).floor()), v


def _on_the_binade_of(got: Tensor, oracle: Tensor) -> Tensor:
    """Returns what `got` would be if every step of its bits from the oracle's were as long as the oracle's own.

    v is rounded without bias in its bits. Across a power of two, that is a slight bias in its value, which shows in a
    sample of ten million.
    """
    exponent, own = torch.frexp(oracle).exponent, torch.frexp(got.to(oracle))
    return torch.ldexp(own.mantissa + (own.exponent - exponent) / 2, exponent)


def peer_optimizer(name: str) -> Callable[..., Optimizer]:
    return importlib.import_module(PEERS[name]).AdamW8bit


class Adam8Trial(AdamTrial):
    @staticmethod
    def covers(case: Case) -> list[AnyKernel]:
        return [CODED_UPDATE if kernel is UPDATE else kernel for kernel in AdamTrial.covers(case)]

    def _tensor(self, name: str, shape: Sequence[int], dtype: str) -> Tensor:
        if name in _MOMENTS:
            return self._codes(shape)
        if name in SCALE_LISTS:
            return self._scales(name, blocks=-(-math.prod(shape) // BLOCK_SIZE))
        return super()._tensor(name, shape, dtype)

    def _codes(self, shape: Sequence[int]) -> Tensor:
        if self.device.type == "meta":
            return torch.empty(shape, dtype=torch.int8, device=self.device)
        codes = self.random(shape, "int32").remainder_(255).sub_(127).to(torch.int8)
        return codes if codes.is_contiguous() else codes.T  # codes have their dimensions in the order of memory

    def _scales(self, name: str, blocks: int) -> Tensor:
        if self.device.type == "meta":
            return torch.empty(blocks, dtype=torch.float32, device=self.device)
        least, most = _SCALE_RANGES[name]
        scales = self.random([blocks], "float32").sigmoid_() * (most - least) + least
        return scales.floor() if name == "spacings" else scales

    def _optimizer_class(self) -> Callable[..., Optimizer]:
        return fused_ops.optim.Adam if "l2" in self.case.options else fused_ops.optim.AdamW8bit

    def _ours(self) -> Optimizer:
        optimizer = super()._ours()
        optimizer.param_groups[0]["state_dtype"] = torch.int8
        for index, param in enumerate(self.lists["params"]):
            state = optimizer.state[param]
            del state["exp_avg"], state["exp_avg_sq"]
            state.update({key: self.lists[name][index] for name, key in STATE_KEYS.items()})
            state["block_order"] = block_order_of(range(param.dim()) if param.is_contiguous() else (1, 0))
        return optimizer

    def _peer_step(self, kind: Callable[..., Optimizer], **options: Any) -> Callable[[], object]:
        return kind(self.lists["params"], **self._settings(), **options).step

    def _package_step(self, name: str) -> Callable[[], object]:
        return self._peer_step(peer_optimizer(name))

    def peers(self) -> Peers:
        """The peers make their own state, and neither clip nor average. `native` has float moments."""
        if "clip" in self.case.options or "emas" in self.lists:
            return {}
        peers: Peers = {"native": functools.partial(self._peer_step, torch.optim.AdamW, fused=True)}
        for name in filter(importlib.util.find_spec, PEERS):
            peers[name] = functools.partial(self._package_step, name)
        return peers

    @functools.cached_property
    def _samples(self) -> dict[str, Sample]:
        samples = {}
        for name, tensors in self.lists.items():
            judged = functools.partial(
                judged_blocks, per_block=1 if name in SCALE_LISTS else BLOCK_SIZE, block=BLOCK_SIZE
            )
            samples[name] = Sample(self.case, tensors, judged)
        return samples

    @functools.cached_property
    def _blocks(self) -> Tensor:
        """Returns, for each judged element, which of the judged scales is its block's."""
        lengths = [view.shape[1] for view in self._samples["params"].views for _ in range(len(view))]
        return torch.repeat_interleave(torch.tensor(lengths, dtype=torch.int64)).to(self.oracle_device)

    def _as_floats(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        codes = [stored[name].to(self.oracle_device) for name in _MOMENTS]
        scales = [stored[name].to(self.oracle_device)[self._blocks] for name in SCALE_LISTS]
        moments = [moment.float().to(self.device) for moment in decoded(*codes, *scales)]
        others = {name: values for name, values in stored.items() if name not in SCALE_LISTS}
        return others | dict(zip(_MOMENTS, moments, strict=True))

    def _judge(self, name: str, got: Tensor, oracle: dict[str, Tensor]) -> accuracy.Verdict:
        """A moment must be within one code of the oracle's."""
        m, v = (oracle[moment] for moment in _MOMENTS)
        if name == "exp_avg_sqs":
            return accuracy.judge_unbiased(name, _on_the_binade_of(got, v), v, 1.05 * v * _WIDEST_SPACING / 2**23)
        if name == "exp_avgs":
            ratios = m.abs() / v.sqrt()
            largest = torch.zeros_like(ratios).scatter_reduce(0, self._blocks, ratios, "amax")[self._blocks]
            # The widest gap between squares, and a root that may be half of the true one.
            return accuracy.judge_unbiased(name, got, m, spacing=2 / 127 * 2.1 * largest * v.sqrt())
        return super()._judge(name, got, oracle)
