"""What all block configs have. Each kernel's config is a subclass, which adds the sizes of its tiles."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from typing_extensions import Self

MAX_TILE = 2**20  # Triton's limit

Values = Mapping[str, int]  # a config's parameters by name, as users and tuned tables give them


class Range(NamedTuple):
    least: int
    greatest: int
    powers_of_two: int | None = None  # the most that may add up to the value
    multiple_of: int = 1

    def fault(self, value: object) -> str | None:
        kinds = {None: "an integer", 1: "a power of two", 2: "a power of two, or a sum of two,"}
        expected = f"{kinds[self.powers_of_two]} from {self.least} to {self.greatest}"
        if type(value) is not int or not self.least <= value <= self.greatest:
            return expected
        if self.powers_of_two is not None and value.bit_count() > self.powers_of_two:
            return expected
        return f"a multiple of {self.multiple_of}" if value % self.multiple_of else None


class Switch:
    def fault(self, value: object) -> str | None:
        return None if isinstance(value, int) and value in (0, 1) else "true or false"


class Parameter(NamedTuple):
    allowed: Range | Switch
    only_on: str | None  # the one backend that reads it
    is_optional: bool  # in a tuned table, since those of earlier releases lack it. The field's default then applies


def parameter(
    allowed: Range | Switch, default: Any = dataclasses.MISSING, only_on: str | None = None, is_optional: bool = False
) -> Any:
    """Declares a field that users and the tuner may set. Any other field is the heuristic's alone."""
    return dataclasses.field(default=default, metadata={"parameter": Parameter(allowed, only_on, is_optional)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    programs_per_core: int = parameter(Range(0, 1024), default=0)  # 0 means a program for each task
    num_warps: int = parameter(Range(1, 32, powers_of_two=1), default=4, only_on="gpu")
    # Of a thread. 0 means as many as let a core hold `programs_per_core` programs at once.
    max_registers: int = parameter(Range(0, 256, multiple_of=8), default=0, only_on="gpu", is_optional=True)
    multibuffer: bool = parameter(Switch(), default=False, only_on="ascend")
    prefetch: bool = parameter(Switch(), default=True, only_on="cpu")
    stream_stores: bool = parameter(Switch(), default=False, only_on="cpu", is_optional=True)

    @property
    def tile_elements(self) -> int:
        return 1

    @property
    def tiles_ahead(self) -> int:
        """Returns how many tiles a GPU loads into shared memory before it needs them."""
        return 0

    def describe_tile(self) -> str:
        return str(self.tile_elements)

    @classmethod
    def parameters(cls) -> dict[str, Parameter]:
        return {field.name: field.metadata["parameter"] for field in dataclasses.fields(cls) if field.metadata}

    @classmethod
    def names_on(cls, backend: str) -> list[str]:
        return [name for name, found in cls.parameters().items() if found.only_on in (None, backend)]

    @classmethod
    def completed(cls, stored: Values) -> dict[str, int]:
        """Returns a table's values, and the default of each optional parameter that they lack."""
        defaults = {name: getattr(cls, name) for name, found in cls.parameters().items() if found.is_optional}
        return defaults | dict(stored)

    @classmethod
    def values_fault(cls, values: Mapping[str, object]) -> str | None:
        parameters = cls.parameters()
        for name, value in values.items():
            if name not in parameters:
                return f"{name} is not a parameter; expected one of {', '.join(sorted(parameters))}"
            if expected := parameters[name].allowed.fault(value):
                return f"{name} is {value!r}; expected {expected}"
        return None

    def values(self, backend: str) -> dict[str, int]:
        return {name: getattr(self, name) for name in self.names_on(backend)}

    def changed(self, values: Values, backend: str) -> Self:
        """The parameters of other backends are passed over."""
        changes: dict[str, Any] = {name: values[name] for name in self.names_on(backend) if name in values}
        return dataclasses.replace(self, **changes)
