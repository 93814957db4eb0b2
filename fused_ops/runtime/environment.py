"""Reads the variables that every call must see afresh."""

import os
from collections.abc import Callable
from typing import Any


def reader_of(name: str) -> Callable[[], str | None]:
    """Returns a function that gives the variable's value, or None.

    `os.environ` raises and catches two exceptions for a name that is not set, so its own dict is asked first.
    """
    environment: Any = os.environ
    if not hasattr(environment, "_data"):
        return lambda: os.environ.get(name)
    key, encoded = environment.encodekey(name), environment._data
    return lambda: os.environ.get(name) if key in encoded else None
