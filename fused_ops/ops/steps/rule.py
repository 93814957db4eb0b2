"""What an update rule declares to the engine."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops.abi.roles import Role
from fused_ops.abi.steps import STEP_DTYPES
from fused_ops.multi_tensor.batch import Batch, Tags
from fused_ops.ops.steps.groups import SHARED_SETTINGS, DeviceSettings, Group, Scheduled, Setting
from fused_ops.ops.steps.records import Control
from fused_ops.runtime.specs import AnyKernel

Options = Mapping[str, Any]  # an optimizer's parameter group
# It takes the weights, the gradient, the state by its keys, the settings by their names, and the number of the step.
# It returns the new weights, and puts new tensors in the state. It must work in float64 too, and never wait.
Formula = Callable[[Tensor, Tensor, dict[str, Tensor], Mapping[str, Scheduled], Tensor], Tensor]


class State(NamedTuple):
    """Declares a tensor that a rule keeps for each parameter. It starts as zeros."""

    key: str  # in the optimizer's state
    is_wanted: Callable[[Options], bool] | None = None  # if only some groups keep it
    # If it has another shape than the parameter's, or none for some parameters. It is then float32.
    shape_for: Callable[[torch.Size], Sequence[int] | None] | None = None
    role: Role = Role(written=True)

    @property
    def list_name(self) -> str:
        return f"{self.key}s"

    @property
    def is_optional(self) -> bool:
        return self.is_wanted is not None or self.shape_for is not None


# The state that the shared options call for.
EMA = State("ema", role=Role(written=True, optional=True, dtypes=(torch.float32,)))
# bfloat16 even beside float16, where what is lost would underflow.
COMPENSATION = State("compensation", role=Role(written=True, optional=True, dtypes=(torch.bfloat16,)))


class Work(NamedTuple):
    """Holds a batch, with the step's scalars on its device."""

    batch: Batch
    groups: Sequence[Group]
    control: Control


class Rule(abc.ABC):
    """Making one registers it. The engine does the clipping, loss scaling, rounding, averaging and counting."""

    def __init__(
        self,
        *,
        name: str,
        state: Sequence[State],
        settings: Sequence[Setting],
        formula: Formula,
        kernel: AnyKernel,
        more_roles: Sequence[Role] = (),
        other_kernels: Sequence[AnyKernel] = (),
    ) -> None:
        self.name, self.state, self.formula, self.kernel = name, tuple(state), formula, kernel
        self.kernels, self.own_settings = (kernel, *other_kernels), tuple(settings)
        self.settings = (*SHARED_SETTINGS, *settings)
        optional = [one for one in state if one.is_optional] + [EMA, COMPENSATION]
        # Tuned tables name the lists in this order.
        self.roles = (
            Role("params", written=True),
            Role("grads"),
            *[one.role._replace(name=one.list_name) for one in state if not one.is_optional],
            Role("steps", dtypes=STEP_DTYPES, elements_per_value=None),
            *[one.role._replace(name=one.list_name, optional=True) for one in optional],
            *more_roles,
        )
        self.counting_roles = tuple(
            role._replace(written=True) if role.name == "steps" else role for role in self.roles
        )
        self.columns = {role.name: column for column, role in enumerate(self.roles)}
        RULES[name] = self

    @abc.abstractmethod
    def prepare(self, work: Work) -> AnyKernel:
        """Plans the batch's launches, before any is made. Returns the kernel that writes the weights."""

    @abc.abstractmethod
    def launch(self, work: Work, tags: Tags, settings: DeviceSettings) -> Tensor:
        """Returns the manifest that it walked."""

    def read_state(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns one parameter's state in float32, for the plain formula."""
        return {one.key: tensors[one.list_name].float() for one in self.state if one.list_name in tensors}

    def coded_state(
        self, tensors: Mapping[str, Tensor], state: Mapping[str, Tensor], group: Group, bits: Callable[[], Tensor]
    ) -> dict[str, Tensor] | None:
        """Returns the values for each list, if the state is not kept as floats. `bits` draws the noise."""
        return None


RULES: dict[str, Rule] = {}  # by name


def rounding_switches(work: Work, is_always_random: bool = False) -> dict[str, bool]:
    """Returns whether any entry draws noise, and whether some round to nearest all the same."""
    dtypes = work.batch.dtypes
    stores_bfloat16 = any(dtype == torch.bfloat16 for name, dtype in dtypes.items() if name != "grads")
    are_stochastic = [group.stochastic for group in work.groups]
    stochastic = is_always_random or "compensations" in dtypes or (stores_bfloat16 and any(are_stochastic))
    return {"stochastic": stochastic, "nearest": stochastic and stores_bfloat16 and not all(are_stochastic)}
