"""One step of each update rule, written from its paper. Nothing here comes from the library, whose formulas it judges.

Each function takes the weights, the gradient, the state, the settings and the number of the step. It returns the new
weights, and puts the new state in place of the old.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def lion(p: Tensor, g: Tensor, state: dict[str, Tensor], settings: Mapping[str, Any], t: Tensor) -> Tensor:
    """Follows Chen and others, "Symbolic Discovery of Optimization Algorithms"."""
    direction = g.lerp(state["exp_avg"], settings["beta1"]).sign()
    state["exp_avg"] = g.lerp(state["exp_avg"], settings["beta2"])
    return p - settings["lr"] * (direction + settings["weight_decay"] * p)


def _root_mean_square(values: Tensor) -> float:
    return torch.linalg.vector_norm(values).item() / values.numel() ** 0.5


def adafactor(p: Tensor, g: Tensor, state: dict[str, Tensor], settings: Mapping[str, Any], t: Tensor) -> Tensor:
    """Follows Shazeer and Stern, "Adafactor", with the moment and the weight decay that transformers adds.

    The paper keeps the sums of the rows and of the columns, and the state holds their means.
    """
    step = t.item()
    beta2, squares = 1 - step ** settings["decay_rate"], g.square() + settings["eps"]
    if g.dim() < 2:
        estimate = state["exp_avg_sq"] = squares.lerp(state["exp_avg_sq"], beta2)
    else:
        height, width = g.shape[-2:]
        rows = squares.sum(-1).lerp(state["exp_avg_sq_row"] * width, beta2)
        columns = squares.sum(-2).lerp(state["exp_avg_sq_col"] * height, beta2)
        state["exp_avg_sq_row"], state["exp_avg_sq_col"] = rows / width, columns / height
        estimate = torch.einsum("...i,...j,...->...ij", rows, columns, 1 / rows.sum(-1))

    lr = settings["lr"]
    if settings["relative_step"]:
        lr = min(1e-6 * step if settings["warmup_init"] else 1e-2, step**-0.5)
    if settings["scale_parameter"]:
        state["RMS"] = p.new_tensor(_root_mean_square(p))
        lr *= max(settings["least_rms"], state["RMS"].item())

    update = g / estimate.sqrt()
    update *= lr / max(1, _root_mean_square(update) / settings["clip_threshold"])
    if "exp_avg" in state:
        update = state["exp_avg"] = update.lerp(state["exp_avg"], settings["beta1"])
    return p - update - lr * settings["weight_decay"] * p


ORACLES = {"lion": lion, "adafactor": adafactor}
