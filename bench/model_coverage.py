"""Counts what `patch` fuses in diffusers' models, and compares their results with eager's.

    python bench/model_coverage.py MODELS.json RESULTS.json

MODELS.json maps a model's class name to its `config`, its `inputs`, and the number of `modulations` in one forward.
An input tensor is {"randn": SHAPE}, {"tensor": VALUES, "dtype": NAME} or {"full": SHAPE, "value": N, "dtype": NAME},
and a tuple is {"tuple": ITEMS}.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import diffusers
import torch
from fused_ops_autotune import machine
from fused_ops_autotune.cases.modulation import ROW_NORMS
from rich.progress import track
from torch import Tensor
from torch.utils._pytree import tree_leaves

import fused_ops
from fused_ops.runtime import scope
from fused_ops.runtime.plans import Plan

_Q_NORM = re.compile(r"(norm_q|q_norm|query_norm|q_rms_norm)$")


def decoded(value: Any) -> Any:
    match value:
        case {"randn": shape}:
            return torch.randn(shape)
        case {"tensor": values, "dtype": dtype}:
            return torch.tensor(values, dtype=getattr(torch, dtype))
        case {"full": shape, "value": number, "dtype": dtype}:
            return torch.full(shape, number, dtype=getattr(torch, dtype))
        case {"tuple": items}:
            return tuple(map(decoded, items))
        case dict():
            return {name: decoded(item) for name, item in value.items()}
        case list():
            return list(map(decoded, value))
    return value


def built(name: str, config: dict[str, Any]) -> torch.nn.Module:
    """Every weight is random, since some start as zero, which would hide a block, and some uninitialised."""
    model = getattr(diffusers, name)(**config).eval()
    for param in model.parameters():
        torch.nn.init.normal_(param, std=0.2)
    return model


def outcome(model: torch.nn.Module, inputs: dict[str, Any]) -> dict[str, Tensor]:
    """Returns all the outputs as one vector, and all the gradients as another."""
    out = torch.cat([leaf.flatten() for leaf in tree_leaves(model(**inputs)) if torch.is_tensor(leaf)])
    seed = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(out, list(model.parameters()), seed, allow_unused=True, materialize_grads=True)
    return {"outputs": out.detach(), "gradients": torch.cat([gradient.flatten() for gradient in gradients])}


def launch_counts(plans: list[Plan]) -> dict[str, int]:
    counts = dict.fromkeys(("modulations_in_a_norm", "rotations_with_a_norm", "rotations_alone"), 0)
    for plan in plans:
        op, variant = plan.report.kernel.removesuffix("_forward"), plan.problem.variant
        if op in ROW_NORMS and "scale=" in variant:
            counts["modulations_in_a_norm"] += 1
        elif op == "norm_rope" and "cos=" in variant:
            counts["rotations_alone" if "no-norm" in variant else "rotations_with_a_norm"] += 1
    return counts


def measure(name: str, described: dict[str, Any]) -> dict[str, Any]:
    torch.manual_seed(0)
    model, inputs, plans = built(name, described["config"]), decoded(described["inputs"]), []
    theirs = outcome(model, inputs)
    with scope.changed(observer=lambda plan, _: plans.append(plan)):
        report = fused_ops.patch(model)
        ours = outcome(model, inputs)
    real_modules = [path for path, module in model.named_modules() if type(module) is not torch.nn.Identity]
    return {
        "model": name,
        **{f"difference_of_{part}": ((ours[part] - theirs[part]).norm() / theirs[part].norm()).item() for part in ours},
        "blocks": len(report.blocks),
        "fused_blocks": len(report.fused.keys() & report.blocks),
        "modulations": described["modulations"],
        "has_qk_norm": any(map(_Q_NORM.search, real_modules)),
        **launch_counts(plans),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("results", type=Path)
    paths = parser.parse_args()
    models = json.loads(paths.models.read_bytes())
    document = {
        "device": machine.device_name(torch.device("cpu")),
        "versions": machine.installed() | {"diffusers": diffusers.__version__},
        "results": [measure(name, described) for name, described in track(models.items(), "tracing")],
    }
    paths.results.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main()
