"""What every family of the catalogue holds, and the helpers with which it reads a call of a shapes file."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from fused_ops_autotune.cases.base import Case

Call = dict[str, Any]  # as a shapes file has it


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """Holds the cases of the operators that share their shapes. `RowFamily` and `ListFamily` add how to run them."""

    checked: Sequence[Case]  # small, in every dtype: for `check`, and for the tests that every operator gets
    audited: Sequence[Case] = ()  # besides the workloads: each option that changes the code, and the edges
    emulated: Sequence[Case] = ()  # for the executors, if `checked` is too slow there or misses a jit function
    first_workloads: tuple[str, ...] = ()  # what a short run should reach, in order. `bench --quick` takes the first
    headlines: Mapping[str, str] = dataclasses.field(default_factory=dict)  # operator -> its line in bench's summary
    # Makes the cases of a call whose op and shape are valid, or raises ValueError or KeyError. None if none is recorded
    recorded: Callable[[Call], list[Case]] | None = None


def names_in(call: Call, key: str, allowed: Sequence[str]) -> tuple[str, ...]:
    """Returns the names that the call lists under `key`, in the order of `allowed`."""
    given = call.get(key, [])
    if not isinstance(given, list) or not all(name in allowed for name in given):
        raise ValueError(f"{key} is {given!r}; expected some of {', '.join(allowed)}")
    return tuple(name for name in allowed if name in given)


def form_in(operands: dict[str, Any], name: str, dtypes: Collection[str], layouts: Sequence[str] = ()) -> str:
    """Returns an operand's "dtype [layout]", and refuses any other dtype or layout than those given."""
    form = operands[name]
    dtype, _, layout = str(form).partition(" ")
    if dtype not in dtypes or layout not in ("", *layouts):
        after = f", and perhaps one of {', '.join(layouts)}" if layouts else ""
        raise ValueError(f"{name} is {form!r}; expected one of {', '.join(dtypes)}{after}")
    return form
