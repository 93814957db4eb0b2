"""A kernel's spec: all that the library, the tuner and the audit know about it."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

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
_Choice = TypeVar("_Choice")

# Changes to the default config, of parameters that act together.
# The tuner tries each change alone, and then the best change of every group at once.
ChangeGroup = list[dict[str, int]]


def grid(**axes: Iterable[int]) -> ChangeGroup:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def around(value: int) -> list[int]:
    return [size for size in (value // 2, value, value * 2) if size]


def streams_nothing(problem: Problem, config: Config) -> Traffic:
    """Serves as `bytes_moved` for a kernel that handles only a few numbers for each tensor or chunk."""
    return Traffic(read=0, written=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PerBackend(Generic[_Choice]):
    gpu: _Choice
    ascend: _Choice
    cpu: _Choice
    interpreter: _Choice

    def of(self, target: Target) -> _Choice:
        return getattr(self, target.backend)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class KernelSpec(Generic[ProblemT, ConfigT]):
    name: str  # in `record_launches`, `use_config` and tuned tables
    revision: int  # raise it when an edit may change which config is best. Older entries are then tuned again
    functions: tuple[JitFunction, ...]  # a plan picks one
    needing_any_rows: tuple[JitFunction, ...] = ()  # those of them that serve only a backend that `reads_any_rows`
    config_type: type[ConfigT]
    shape_rank: int
    heuristics: PerBackend[Callable[[ProblemT, Target], ConfigT]]
    # None if the heuristic's config is the only one.
    search_spaces: PerBackend[Callable[[ProblemT, Target, ConfigT], list[ChangeGroup]]] | None
    # What a tile of the main loop moves. The audit demands vector code that moves as much.
    bytes_moved: Callable[[ProblemT, ConfigT], Traffic]
    # What a launch reads a second time, by design.
    bytes_reread: Callable[[ProblemT, ConfigT], int] | None = None
    # Whether a * b + c may be rounded once. Results then depend on the config, and an optimizer's replicas would drift.
    may_contract: bool = False
    # What the shipped tables try for an Ascend, beside the heuristic's config. Of equal counts, the first is taken.
    tiles_to_fit: Callable[[ProblemT, ConfigT], ChangeGroup] | None = None

    @property
    def is_tunable(self) -> bool:
        return self.search_spaces is not None

    def functions_for(self, backend: Backend) -> list[JitFunction]:
        return [one for one in self.functions if backend.reads_any_rows or one not in self.needing_any_rows]

    def heuristic(self, problem: ProblemT, target: Target) -> ConfigT:
        return self.heuristics.of(target)(problem, target)

    def search_space(self, problem: ProblemT, target: Target, default: ConfigT) -> list[ChangeGroup]:
        """Returns the groups of changes, without those that change nothing."""
        if self.search_spaces is None:
            return []
        groups = [
            [change for change in group if default.changed(change, target.backend) != default]
            for group in self.search_spaces.of(target)(problem, target, default)
        ]
        return [group for group in groups if group]


AnyKernel = KernelSpec[Any, Any]
KERNELS: dict[str, AnyKernel] = {}  # by name


def register_kernel(kernel: KernelSpec[ProblemT, ConfigT]) -> KernelSpec[ProblemT, ConfigT]:
    """Users can then configure it, and the audit fails unless a case launches it."""
    KERNELS[kernel.name] = kernel
    return kernel
