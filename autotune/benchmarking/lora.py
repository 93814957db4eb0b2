"""A model as most people fine-tune it: frozen, with low-rank adapters on its attention, and checkpointed."""

import copy
from typing import Any

from torch import Tensor, nn

RANK = 16


class _Adapted(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        like: dict[str, Any] = {"bias": False, "device": base.weight.device, "dtype": base.weight.dtype}
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, RANK, **like), nn.Linear(RANK, base.out_features, **like)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def with_adapters(model: nn.Module) -> nn.Module:
    """Returns a copy whose frozen weights share the model's memory. q, k, v and attention's output get adapters."""
    frozen = {id(param): nn.Parameter(param.detach(), requires_grad=False) for param in model.parameters()}
    adapted: Any = copy.deepcopy(model, frozen)
    for path, module in list(adapted.named_modules()):
        if isinstance(module, nn.Linear) and path.endswith(("to_q", "to_k", "to_v", "to_out.0", "qkv", "projection")):
            adapted.set_submodule(path, _Adapted(module))
    adapted.enable_gradient_checkpointing()
    return adapted
