"""A kernel's spec and its tiling: all that the library, the tuner and the audit know about it."""

import abc
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

from fused_ops import backends
from fused_ops.backends.base import Backend, Target, Traffic
from fused_ops.backends.calls import JitFunction
from fused_ops.backends.config import Config


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem(abc.ABC):
    """Describes the work of one launch, as far as the choice of a config depends on it."""

    variant: str  # the dtypes and options that change the code
    per_element: Traffic  # of the large operands

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Returns the shape as tuned tables have it. The last size matters most."""

    @property
    @abc.abstractmethod
    def elements(self) -> int: ...

    def elements_in_a_tile(self, config: Any) -> float:
        """Returns how many a tile of the main loop holds on average, without its padding."""
        return config.tile_elements

    def can_borrow(self, config: Any, tuned_shape: Sequence[int], backend: Backend) -> bool:
        """Returns whether a config that was tuned at another shape suits this one."""
        return True


ProblemT = TypeVar("ProblemT", bound=Problem)
ConfigT = TypeVar("ConfigT", bound=Config)

# Changes to the default config, of parameters that act together.
# The tuner tries each change alone, and then the best change of every group at once.
ChangeGroup = list[dict[str, int]]


def grid(**axes: Iterable[int]) -> ChangeGroup:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def around(value: int) -> list[int]:
    return [size for size in (value // 2, value, value * 2) if size]


class Tiling(Generic[ProblemT, ConfigT]):
    """Describes a kind of tile: its config, and for each backend its heuristic and what the tuner tries.

    A subclass overrides what differs from the config's own defaults, and from an empty search space.
    """

    config_type: type[ConfigT]
    shape_rank: int  # of its problems

    def config(self, target: Target, **values: int) -> ConfigT:
        """Returns the config that has these values, and the backend's defaults for the rest."""
        fields: dict[str, Any] = backends.of(target).config_defaults(target) | values
        return self.config_type(**fields)

    def heuristic(self, problem: ProblemT, target: Target) -> ConfigT:
        """Returns the config for when no table has one."""
        by_backend = {
            "gpu": self.on_gpu,
            "ascend": self.on_ascend,
            "cpu": self.on_cpu,
            "interpreter": self.on_interpreter,
        }
        return by_backend[target.backend](problem, target)

    def on_gpu(self, problem: ProblemT, target: Target) -> ConfigT:
        return self.config(target)

    def on_ascend(self, problem: ProblemT, target: Target) -> ConfigT:
        return self.config(target)

    def on_cpu(self, problem: ProblemT, target: Target) -> ConfigT:
        return self.config(target)

    def on_interpreter(self, problem: ProblemT, target: Target) -> ConfigT:
        return self.config(target)

    def search_space(self, problem: ProblemT, target: Target, default: ConfigT) -> list[ChangeGroup]:
        """Returns the groups of changes that the tuner tries, without those that change nothing."""
        by_backend = {
            "gpu": self.gpu_space,
            "ascend": self.ascend_space,
            "cpu": self.cpu_space,
            "interpreter": self.interpreter_space,
        }
        groups = [
            [change for change in group if default.changed(change, target.backend) != default]
            for group in by_backend[target.backend](problem, target, default)
        ]
        return [group for group in groups if group]

    def gpu_space(self, problem: ProblemT, target: Target, default: ConfigT) -> list[ChangeGroup]:
        return []

    def ascend_space(self, problem: ProblemT, target: Target, default: ConfigT) -> list[ChangeGroup]:
        return []

    def cpu_space(self, problem: ProblemT, target: Target, default: ConfigT) -> list[ChangeGroup]:
        return []

    def interpreter_space(self, problem: ProblemT, target: Target, default: ConfigT) -> list[ChangeGroup]:
        return []

    def tiles_to_fit(self, problem: ProblemT, target: Target, default: ConfigT) -> ChangeGroup:
        """Returns what is tried for an Ascend's table when there is no chip to time, beside the heuristic's config.

        Where there are no estimates, the first that passes is taken. With nothing to try, the kernel gets no entry.
        """
        return []

    def bytes_moved(self, problem: ProblemT, config: ConfigT) -> Traffic:
        """Returns what a tile of the main loop moves. The audit demands vector code that moves as much."""
        return problem.per_element.times(config.tile_elements)

    def bytes_reread(self, problem: ProblemT, config: ConfigT) -> int:
        """Returns what a launch reads a second time, by design."""
        return 0


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class KernelSpec(Generic[ProblemT, ConfigT]):
    name: str  # in `record_launches`, `use_config` and tuned tables
    revision: int  # raise it when an edit may change which config is best. Older entries are then tuned again
    functions: tuple[JitFunction, ...]  # a plan picks one
    needing_any_rows: tuple[JitFunction, ...] = ()  # those of them that serve only a backend that `reads_any_rows`
    tiling: Tiling[ProblemT, ConfigT]
    is_tunable: bool = True  # otherwise the heuristic's config is the only one
    # Whether a * b + c may be rounded once. Results then depend on the config, and an optimizer's replicas would drift.
    may_contract: bool = False

    def functions_for(self, backend: Backend) -> list[JitFunction]:
        return [one for one in self.functions if backend.reads_any_rows or one not in self.needing_any_rows]


AnyTiling = Tiling[Any, Any]
AnyKernel = KernelSpec[Any, Any]
KERNELS: dict[str, AnyKernel] = {}  # by name


def register_kernel(kernel: KernelSpec[ProblemT, ConfigT]) -> KernelSpec[ProblemT, ConfigT]:
    """Users can then configure it, and the audit fails unless a case launches it."""
    KERNELS[kernel.name] = kernel
    return kernel
