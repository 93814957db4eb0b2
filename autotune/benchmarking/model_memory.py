"""`fused-ops bench --model NAME --memory`: a training step's peak memory, with each choice of optimizer."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from fused_ops_autotune import machine
from fused_ops_autotune.benchmarking import memory, results
from fused_ops_autotune.benchmarking.models import build_model
from fused_ops_autotune.terminal import print_table, say
from torch import Tensor

from fused_ops.optim import Adafactor, AdamW, AdamW8bit


class Choice(NamedTuple):
    name: str
    dtype: torch.dtype  # of the weights
    optimizer: Callable[[Iterable[Tensor]], Any]
    bucket_bytes: int | None = None  # if it steps in backward


_ADAFACTOR = functools.partial(Adafactor, lr=1e-5, scale_parameter=False, relative_step=False, max_tensor_norm=1.0)
_CHOICES = (
    Choice("float32, torch's fused AdamW", torch.float32, functools.partial(torch.optim.AdamW, fused=True)),
    Choice("float32, AdamW8bit", torch.float32, AdamW8bit),
    Choice("bfloat16, AdamW", torch.bfloat16, AdamW),
    Choice("bfloat16, AdamW8bit", torch.bfloat16, AdamW8bit),
    Choice("bfloat16, AdamW8bit, in backward by 256 MiB", torch.bfloat16, AdamW8bit, bucket_bytes=2**28),
    Choice("bfloat16, AdamW8bit, in backward by 32 MiB", torch.bfloat16, AdamW8bit, bucket_bytes=2**25),
    Choice("bfloat16, Adafactor, in backward by 256 MiB", torch.bfloat16, _ADAFACTOR, bucket_bytes=2**28),
    Choice("bfloat16, Adafactor, in backward by 32 MiB", torch.bfloat16, _ADAFACTOR, bucket_bytes=2**25),
)


def _measure(choice: Choice, name: str, blocks: int) -> dict[str, Any]:
    """The inputs are tiny, so that activations hide nothing."""
    model, inputs = build_model(name, blocks, machine.device(), machine.CpuWork.TINY)
    torch.nn.Module.to(model, choice.dtype)  # diffusers' own `to` prints a warning that does not apply
    for key, value in inputs.items():
        if isinstance(value, Tensor) and value.dtype == torch.bfloat16:
            inputs[key] = value.to(choice.dtype)
    optimizer = choice.optimizer(model.parameters())

    def step() -> None:
        loss = model(**inputs)[0].float().square().mean()
        if choice.bucket_bytes is not None:
            with optimizer.step_in_backward(choice.bucket_bytes):
                loss.backward()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    step()
    peak = memory.peak_of_step(step, model, inputs, optimizer)
    parameters = sum(param.numel() for param in model.parameters())
    return {"name": choice.name, "workload": name, "parameters": parameters, "peak_bytes": peak}


def run(name: str, blocks: int, json_path: Path | None) -> None:
    document = results.new_document(machine.device(), blocks=blocks)
    for choice in _CHOICES:
        document["results"].append(_measure(choice, name, blocks))
        if json_path is not None:
            results.save(document, json_path)
    rows = [
        (result["name"], f"{result['peak_bytes'] / 2**20:,.0f}", f"{result['peak_bytes'] / result['parameters']:.2f}")
        for result in document["results"]
    ]
    print_table(results.caption(document), ["weights, optimizer", "peak MiB", "bytes a parameter"], rows)
    say(f"{name} with {blocks} blocks has {document['results'][0]['parameters']:,} parameters. The inputs are tiny.")
