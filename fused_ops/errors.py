"""The library's exception, and its warnings."""

import functools
import warnings

NULL_POINTER = 161001
INVALID_PARAMETER = 161002
TILING_ERROR = 561002


class ArgumentError(ValueError):
    """Bad input, found before anything was written. `code` is the aclnn status: 161001, 161002 or 561002."""

    def __init__(self, message: str, code: int = INVALID_PARAMETER) -> None:
        super().__init__(message)
        self.code = code


class SharedMemory(ArgumentError):
    """Two tensors overlap, and one of them is written."""


@functools.lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    warnings.warn(f"fused_ops: {message}", stacklevel=2)
