"""The sweep's matchups of `patch` on whole models. They are small, since `bench --model` times those of real size."""

import copy
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from fused_ops_autotune.benchmarking import models
from fused_ops_autotune.benchmarking.sweep import matchups
from fused_ops_autotune.benchmarking.sweep.matchups import Matchup, Sides
from fused_ops_autotune.cases import accuracy
from fused_ops_autotune.machine import CpuWork
from torch import Tensor, nn

import fused_ops

_Inputs = dict[str, Any]


def _tiny_flux(device: torch.device) -> tuple[nn.Module, _Inputs]:
    with device:
        return models.tiny_flux(num_layers=2, num_single_layers=4), models.tiny_flux_inputs()


def _tiny_flux_with_adapters(device: torch.device) -> tuple[nn.Module, _Inputs]:
    model, inputs = _tiny_flux(device)
    return models.with_adapters(model), inputs


def _dit_block(device: torch.device) -> tuple[nn.Module, _Inputs]:
    return models.build_model("dit-blocks", 1, device, CpuWork.TINY)


def _converted(inputs: _Inputs, device: torch.device, dtype: torch.dtype) -> _Inputs:
    return {name: tensor.to(device).to(dtype) for name, tensor in inputs.items()}


def _step(model: nn.Module, inputs: _Inputs, with_backward: bool) -> Callable[[], tuple[Tensor, ...]]:
    """Returns a function that gives the model's result, or its parameters' gradients."""
    params = [param for param in model.parameters() if param.requires_grad]

    def step() -> tuple[Tensor, ...]:
        with torch.set_grad_enabled(with_backward):
            out = model(**inputs)[0]
            return torch.autograd.grad(out.square().sum(), params, materialize_grads=True) if with_backward else (out,)

    return step


def _joined(tensors: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _set_up(
    build: Callable[[torch.device], tuple[nn.Module, _Inputs]], dtype: str, with_backward: bool, device: torch.device
) -> Sides:
    torch.manual_seed(0)
    model, inputs = build(device)
    inputs, host = _converted(inputs, device, getattr(torch, dtype)), torch.device("cpu")
    nn.Module.to(model, getattr(torch, dtype))  # diffusers' own method warns of every cast
    exact_model = copy.deepcopy(model).cpu().double()
    oracle = _joined(_step(exact_model, _converted(inputs, host, torch.float64), with_backward)())
    fused_ops.patch(patched := models.twin_of(model))
    ours, eager = (_step(one, inputs, with_backward) for one in (patched, model))
    verdict = accuracy.judge("step", _joined(ours()), oracle)
    verdict = verdict._replace(eager_error=accuracy.relative_error(_joined(eager()), oracle))
    return Sides(ours, {"eager": lambda: eager}, matchups.are_as_good_as_eager([verdict]))


def all_matchups() -> list[Matchup]:
    chosen = [("DiT block", "medium", "2x16x1152", matchups.dtype_of_products(), _dit_block)]
    if importlib.util.find_spec("diffusers"):
        chosen.append(("FLUX", "tiny", "1x14x32", "float32", _tiny_flux))
        chosen.append(("FLUX LoRA", "tiny", "1x14x32", "float32", _tiny_flux_with_adapters))
    return [
        Matchup(
            "patch", name + note, "patched", size, shape, dtype, functools.partial(_set_up, build, dtype, bool(note))
        )
        for name, size, shape, dtype, build in chosen
        for note in ("", " +backward")
    ]
