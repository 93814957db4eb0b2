"""Measures a patched model's bfloat16 error over eager's, for the table in docs/performance.md.

PYTHONPATH=tests python tests/models/error_ratios.py RESULTS.json [FAMILY ...]
"""

import copy
import json
import sys
from pathlib import Path

import diffusers
import torch
from fused_ops_autotune import machine
from rich.progress import track
from support import DEVICE
from tiny_models import FAMILIES, make, outcome, patched_copy
from torch.utils._pytree import tree_map_only

from fused_ops.runtime import scope

MODELS = 100
RATIOS = ("output", "gradients", "output_under_autocast", "gradients_under_autocast")


def errors(got, oracle):
    """Returns the error of the output, and that of all gradients together."""
    squares = {name: (got[name] - value).square().sum() for name, value in oracle.items()}
    return torch.stack([squares.pop("out"), sum(squares.values())]).sqrt()


def log_ratios(family, seed):
    """Compares with bfloat16 weights, then under autocast. All runs start from the same bfloat16 values."""
    torch.manual_seed(seed)
    model, inputs = make(family)
    inputs = tree_map_only(torch.Tensor, lambda value: value.bfloat16().to(value.dtype), inputs)
    oracle = outcome(copy.deepcopy(model.bfloat16()).double(), inputs)
    twin, ratios = patched_copy(model), []
    for dtype in (torch.bfloat16, torch.float32):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == torch.float32):
            ours, theirs = (errors(outcome(one.to(dtype), inputs), oracle) for one in (twin, model))
        ratios.append(ours / theirs)
    return torch.cat(ratios).log()


def measure(family):
    logs = torch.stack([log_ratios(family, seed) for seed in range(MODELS)])
    means = dict(zip(RATIOS, logs.mean(0).exp().tolist(), strict=True))
    return {"family": family, **means, "largest_standard_error": logs.std(0).max().item() / MODELS**0.5}


if __name__ == "__main__":
    diffusers.logging.set_verbosity_error()  # or it warns of every cast
    path, *families = sys.argv[1:]
    document = {
        "device": machine.device_name(DEVICE),
        "backend": scope.context_for(DEVICE).backend.name,
        "versions": machine.installed() | {"diffusers": diffusers.__version__},
        "models_of_each_family": MODELS,
        "results": [measure(family) for family in track(families or FAMILIES, "measuring")],
    }
    Path(path).write_text(json.dumps(document, indent=1) + "\n")
