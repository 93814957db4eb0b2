"""What an update rule declares, and the record of a step that it is given."""

import abc
import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.abi import Role
from fused_ops.backends.calls import Argument
from fused_ops.multi_tensor.engine import Batch, Tags, Walk
from fused_ops.multi_tensor.layout import Sublist
from fused_ops.optim.groups import SHARED_SETTINGS, Group, ParamGroup, Scheduled, Setting, is_on, upload_settings
from fused_ops.runtime.specs import AnyKernel

_WRITTEN = Role(written=True)
STEP_DTYPES = (torch.float32, torch.int64)
# float32 cannot count past the limit, and the rounding noise must go on changing. So a count there goes back a little.
STEP_LIMIT = 2.0**24
STEP_RESTART = STEP_LIMIT - 2.0**20

# It takes the weights, the gradient, the state by its keys, the settings by their names, and the number of the step.
# It returns the new weights, and puts new tensors in the state. It must work in float64 too, and never wait.
Formula = Callable[[Tensor, Tensor, dict[str, Tensor], Mapping[str, Scheduled], Tensor], Tensor]


class Tag(enum.IntEnum):
    """Names the tags of a step's manifest."""

    GROUP = 0
    OFFSET = 1  # of the entry's first element in the unsharded parameter
    NUMBER = 2  # of the entry in the lists, where its norm is


@dataclasses.dataclass(frozen=True)
class State:
    """Declares a tensor that a rule keeps for each parameter. It starts as zeros."""

    key: str  # in the optimizer's state
    is_wanted: Callable[[ParamGroup], bool] | None = None  # if only some groups keep it
    # If it has another shape than the parameter's, or none for some parameters. It is then float32.
    shape_for: Callable[[torch.Size], Sequence[int] | None] | None = None
    role: Role = _WRITTEN
    list_name: str = dataclasses.field(init=False)
    is_optional: bool = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        """Works out once what every step reads."""
        object.__setattr__(self, "list_name", f"{self.key}s")
        object.__setattr__(self, "is_optional", self.is_wanted is not None or self.shape_for is not None)


# The state that the shared options call for.
EMA = State("ema", role=Role(written=True, optional=True, dtypes=(torch.float32,)))
# bfloat16 even beside float16, where what is lost would underflow.
COMPENSATION = State("compensation", role=Role(written=True, optional=True, dtypes=(torch.bfloat16,)))


@dataclasses.dataclass(kw_only=True)
class Step:
    """Describes one step of a rule. An entry is a parameter with its gradient and state."""

    rule: "Rule"
    lists: dict[str, Sequence[Tensor]]  # by the names of the rule's roles. An optional list may be left out
    owners: dict[str, Sequence[int]]  # for each optional list that is given, the entries that its tensors belong to
    groups: Sequence[Group]
    group_indices: Sequence[int]  # of each entry
    offsets: Sequence[int]  # of each entry's first element in the unsharded parameter. They seed the rounding
    count_steps: bool = False  # if so, "steps" hold t - 1 and are advanced. Otherwise they hold t, and are only read

    # Clipping and loss scaling
    max_norm: float = 0.0
    squares: Tensor | None = None  # the sum for all the unscaled gradients, to clip them to `max_norm`
    tensor_norms: Tensor | None = None  # of each unscaled gradient, to clip it by its own
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    # Scalars on the first parameter's device, which a step that counts fills in
    skipped: Tensor | None = None
    grad_norm: Tensor | None = None

    @property
    def roles(self) -> tuple[Role, ...]:
        return self.rule.counting_roles if self.count_steps else self.rule.roles

    def controls(self) -> dict[str, Tensor | None]:
        """Returns the tensors that clip, unscale or skip the step, in the order of the kernels' parameters."""
        return {
            "squares": self.squares,
            "tensor_norms": self.tensor_norms,
            "grad_scale": self.grad_scale,
            "found_inf": self.found_inf,
        }

    def tags(self) -> Tags:
        tags: dict[int, tuple[int, ...]] = {Tag.GROUP: tuple(self.group_indices), Tag.OFFSET: tuple(self.offsets)}
        if self.tensor_norms is not None:
            tags[Tag.NUMBER] = tuple(range(len(self.offsets)))
        return tags


class Rule(abc.ABC):
    """Declares an optimizer's state, settings, formula and kernels. Making a rule registers it.

    Clipping, loss scaling, rounding, averaging and counting are not the rule's work: every step does those.
    """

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
            *[dataclasses.replace(one.role, name=one.list_name) for one in state if not one.is_optional],
            Role("steps", dtypes=STEP_DTYPES, elements_per_value=None),
            *[dataclasses.replace(one.role, name=one.list_name, optional=True) for one in optional],
            *more_roles,
        )
        self.counting_roles = tuple(
            dataclasses.replace(role, written=True) if role.name == "steps" else role for role in self.roles
        )
        self.columns = {role.name: column for column, role in enumerate(self.roles)}
        RULES[name] = self

    @abc.abstractmethod
    def prepare(self, step: Step, batch: Batch) -> Callable[[], Tensor]:
        """Checks and plans the batch's launches. Returns a function that makes them, and returns their manifest.

        The step's settings and controls are on the batch's device.
        """

    def kernel_for(self, sublist: Sublist) -> AnyKernel:
        """Returns the kernel that writes the sublist's weights."""
        return self.kernel

    def read_state(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns one parameter's state in float32, for the plain formula."""
        return {one.key: tensors[one.list_name].float() for one in self.state if one.list_name in tensors}

    def coded_state(
        self, tensors: Mapping[str, Tensor], state: Mapping[str, Tensor], group: Group, bits: Callable[[], Tensor]
    ) -> dict[str, Tensor] | None:
        """Returns the values for each list, if the state is not kept as floats. `bits` draws the noise."""
        return None


RULES: dict[str, Rule] = {}  # by name


def rounding_switches(
    are_stochastic: Sequence[bool], sublist: Sublist, is_always_random: bool = False
) -> tuple[bool, bool]:
    """Returns whether any entry draws noise, and whether some round to nearest all the same."""
    dtypes = sublist.dtypes_by_name
    stores_bfloat16 = any(dtype == torch.bfloat16 for name, dtype in dtypes.items() if name != "grads")
    stochastic = is_always_random or "compensations" in dtypes or (stores_bfloat16 and any(are_stochastic))
    return stochastic, stochastic and stores_bfloat16 and not all(are_stochastic)


_SLOTS = ("FIRST", "SECOND", "THIRD")  # the elementwise kernel's names for a rule's state


class ElementwiseRule(Rule):
    """Treats each element by itself. Its jit function is in `kernels/elementwise.py`, under the rule's name.

    It has up to three tensors of state, of which only the third may be optional. `labels` tell it from another rule
    with the same kernel, in tuned tables and shapes files.
    """

    def __init__(self, *, labels: Sequence[str] = (), **declared: Any) -> None:
        super().__init__(**declared)
        self._labels = tuple(labels)
        parameters = {one.list_name: slot for one, slot in zip(self.state, _SLOTS, strict=False)}
        parameters |= {name: name.upper() for name in ("params", "grads", "steps", "emas", "compensations")}
        self._dtype_parameters = tuple(parameters.get(role.name) for role in self.roles)
        places: dict[str, Argument] = {name: None for slot in _SLOTS for name in (slot, f"{slot}_AT")}
        places |= {f"{slot}_AT": self.columns[name] for name, slot in parameters.items() if self.columns[name] > 1}
        self._places: dict[str, Argument] = places | {"SCALES_AT": self.columns["compensations"] + 1, "RULE": self.name}

    def may_approximate(self, step: Step, sublist: Sublist) -> bool:
        """Returns whether a GPU's approximate root and quotient will do."""
        return False

    @functools.lru_cache(maxsize=256)  # noqa: B019 (a rule lives as long as the process)
    def _walk(
        self,
        sublist: Sublist,
        are_stochastic: tuple[bool, ...],
        has_l2: bool,
        approximate: bool,
        max_norm: float,
        count_steps: bool,
    ) -> Walk:
        is_coded = torch.int8 in sublist.dtypes
        stochastic, nearest = rounding_switches(are_stochastic, sublist, is_always_random=is_coded)
        arguments: dict[str, Argument] = {
            **self._places,
            "max_norm": float(max_norm),
            "STEP_OFFSET": int(count_steps),
            "CODED": is_coded,
            "STOCHASTIC": stochastic,
            "ALL_STOCHASTIC": stochastic and not nearest,
            "L2": has_l2,
            "APPROXIMATE": approximate,
        }
        # Code that can also round to nearest needs more room, so it must not get the other's tile.
        switches = {"stochastic": stochastic, "l2": has_l2, "nearest": nearest}
        return Walk(
            kernel=self.kernel_for(sublist),
            dtype_parameters=self._dtype_parameters,
            arguments=tuple(arguments.items()),
            switches=(*self._labels, *[name for name, is_set in switches.items() if is_set]),
        )

    def prepare(self, step: Step, batch: Batch) -> Callable[[], Tensor]:
        are_stochastic, has_l2 = [], False
        for group in step.groups:
            are_stochastic.append(group.stochastic)
            has_l2 |= is_on(group.values["l2"])
        approximate = self.may_approximate(step, batch.sublist)
        walk = self._walk(batch.sublist, tuple(are_stochastic), has_l2, approximate, step.max_norm, step.count_steps)
        batch.prepare(walk.kernel.name.removesuffix("_update"), walk)

        def launch() -> Tensor:
            settings = upload_settings(step.groups, self.settings, batch.context.device)
            return batch.run(walk, step.tags(), *settings, *step.controls().values())

        return launch
