"""A family of operators knows its own cases: their shapes, their sizes, and how a shapes file has them."""

import abc
from collections.abc import Collection, Sequence
from typing import Any

from fused_ops_autotune.cases.base import Case, Trial

Call = dict[str, Any]  # as a shapes file has it


class Family(abc.ABC):
    kind: str  # "rows" or "lists", as `bench --kind` has it
    ops: tuple[str, ...]
    workloads: Collection[str]
    first_workloads: tuple[str, ...]  # what a run with little time should reach, in that order
    recorded_rank: int  # of the shape in a shapes file
    compiles_quickly: bool  # under torch.compile

    @abc.abstractmethod
    def trial_type(self, op: str) -> type[Trial]: ...

    @abc.abstractmethod
    def workload_cases(self, workload: str, dtype: str | None, all_ops: bool, whole: bool) -> list[Case]:
        """Returns only what the model uses, unless `all_ops`, and only what fits one device, unless `whole`."""

    @abc.abstractmethod
    def shape_cases(self, sizes: tuple[int, ...], op: str | None, dtype: str | None) -> list[Case]:
        """Returns the cases for `--shape`, or none if that shape is not for this family."""

    @abc.abstractmethod
    def small_cases(self) -> list[Case]:
        """Returns every operator in every dtype, for `check`."""

    @abc.abstractmethod
    def audit_cases(self) -> list[Case]:
        """Returns what the audit compiles besides the workloads: each option that changes the code, and the edges."""

    @abc.abstractmethod
    def recorded_cases(self, call: Call) -> list[Case]:
        """Raises ValueError or KeyError for a bad call. Its op, and the types of its shape and operands, are right."""

    @abc.abstractmethod
    def cut_for_cpu(self, case: Case) -> Case:
        """Keeps it far larger than the caches, but such that its float64 oracle fits in memory and takes seconds."""

    @abc.abstractmethod
    def scaled_down(self, case: Case) -> Case:
        """Makes it small enough for the interpreter."""

    @abc.abstractmethod
    def reported_shape(self, case: Case) -> list[int]: ...

    @abc.abstractmethod
    def describe_shape(self, shape: Sequence[int]) -> str: ...

    @abc.abstractmethod
    def elements_of(self, shape: Sequence[int]) -> int: ...

    @abc.abstractmethod
    def is_quick(self, case: Case) -> bool:
        """Returns whether `bench --quick` times it."""

    @abc.abstractmethod
    def slow_peers(self, op: str) -> set[str]:
        """Returns those that `bench --quick` leaves out."""

    def headline(self, op: str) -> str | None:
        """Returns the name of the summary line that the operator counts towards, besides that of its kind."""
        return None

    def priority(self, case: Case) -> int:
        """A case with a lower priority comes first."""
        first = self.first_workloads
        return first.index(case.workload) if case.workload in first else len(first)


def names_in(call: Call, key: str, allowed: Sequence[str]) -> tuple[str, ...]:
    given = call.get(key, [])
    if not isinstance(given, list) or not all(name in allowed for name in given):
        raise ValueError(f"{key} is {given!r}; expected some of {', '.join(allowed)}")
    return tuple(name for name in allowed if name in given)


def form_in(operands: dict[str, Any], name: str, dtypes: Collection[str], layouts: Sequence[str] = ()) -> str:
    form = operands[name]
    dtype, _, layout = str(form).partition(" ")
    if dtype not in dtypes or layout not in ("", *layouts):
        after = f", and perhaps one of {', '.join(layouts)}" if layouts else ""
        raise ValueError(f"{name} is {form!r}; expected one of {', '.join(dtypes)}{after}")
    return form
