"""A rule that treats each element by itself. Its jit function is in `kernels.steps.rules`, under its name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.backends.calls import Argument, JitFunction
from fused_ops.multi_tensor.batch import Tags, Walk
from fused_ops.multi_tensor.specs import ListKernel, list_kernel
from fused_ops.ops.steps.groups import DeviceSettings, is_on
from fused_ops.ops.steps.rule import Rule, Work, rounding_switches
from fused_ops.runtime.specs import AnyKernel, register_kernel

_SLOTS = ("FIRST", "SECOND", "THIRD")


def update_kernel(name: str, revision: int) -> ListKernel:
    """Returns a registered spec, so that each rule is tuned by itself."""
    return register_kernel(list_kernel(name, revision, JitFunction("fused_ops.kernels.steps.update", "update")))


class ElementwiseRule(Rule):
    """It has up to three tensors of state, of which only the third may be optional."""

    def __init__(self, *, labels: Sequence[str] = (), **declared: Any) -> None:
        """`labels` tell it from another rule with the same kernel, in tuned tables and shapes files."""
        super().__init__(**declared)
        self._labels = tuple(labels)
        parameters = {one.list_name: slot for one, slot in zip(self.state, _SLOTS, strict=False)}
        parameters |= {name: name.upper() for name in ("params", "grads", "steps", "emas", "compensations")}
        self._dtype_parameters = tuple(parameters.get(role.name) for role in self.roles)
        places: dict[str, Argument] = {name: None for slot in _SLOTS for name in (slot, f"{slot}_AT")}
        places |= {f"{slot}_AT": self.columns[name] for name, slot in parameters.items() if self.columns[name] > 1}
        self._places: dict[str, Argument] = places | {"SCALES_AT": self.columns["compensations"] + 1, "RULE": self.name}

    def kernel_for(self, work: Work) -> ListKernel:
        return self.kernel

    def may_approximate(self, work: Work) -> bool:
        """Returns whether a GPU's approximate root and quotient will do."""
        return False

    def _walk(self, work: Work) -> Walk:
        is_coded = torch.int8 in work.batch.sublist.dtypes
        rounding = rounding_switches(work, is_always_random=is_coded)
        has_l2 = any(is_on(group.values["l2"]) for group in work.groups)
        arguments: dict[str, Argument] = {
            **self._places,
            "max_norm": float(work.control.max_norm),
            "STEP_OFFSET": int(work.control.count_steps),
            "CODED": is_coded,
            "STOCHASTIC": rounding["stochastic"],
            "ALL_STOCHASTIC": rounding["stochastic"] and not rounding["nearest"],
            "L2": has_l2,
            "APPROXIMATE": self.may_approximate(work),
        }
        # Code that can also round to nearest needs more room, so it must not get the other's tile.
        switches = {"stochastic": rounding["stochastic"], "l2": has_l2, "nearest": rounding["nearest"]}
        return Walk(
            kernel=self.kernel_for(work),
            dtype_parameters=self._dtype_parameters,
            arguments=tuple(arguments.items()),
            switches=(*self._labels, *[name for name, is_set in switches.items() if is_set]),
        )

    def prepare(self, work: Work) -> AnyKernel:
        walk = self._walk(work)
        work.batch.prepare(walk.kernel.name.removesuffix("_update"), walk)
        return walk.kernel

    def launch(self, work: Work, tags: Tags, settings: DeviceSettings) -> Tensor:
        return work.batch.run(self._walk(work), tags, *settings, *work.control.tensors().values())
