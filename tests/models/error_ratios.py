"""Prints the table in docs/models.md of a patched model's bfloat16 error over eager's.

PYTHONPATH=tests python tests/models/error_ratios.py [FAMILY ...]
"""

import copy
import sys

import torch
from support import DEVICE
from tiny_models import FAMILIES, make, outcome, patched_copy
from torch.utils._pytree import tree_map_only

MODELS = 100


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


if __name__ == "__main__":
    for family in sys.argv[1:] or FAMILIES:
        logs = torch.stack([log_ratios(family, seed) for seed in range(MODELS)])
        row = "{:.2f}, {:.2f} | {:.2f}, {:.2f}".format(*logs.mean(0).exp().tolist())
        print(f"| {family} | {row} | standard error at most {logs.std(0).max() / MODELS**0.5:.3f}", flush=True)
