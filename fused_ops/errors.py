"""The library's exception, and its warnings."""

import functools
import warnings

NULL_POINTER = 161001
INVALID_PARAMETER = 161002
TILING_ERROR = 561002


class ArgumentError(ValueError):
    """The input is bad, and nothing has been written.

    Args:
        message: Names the argument, what was given and what is allowed.
        code: Kept as `code`. It is the status that Ascend's own operators would return: 161001 for a missing tensor,
            561002 for lists that do not match in `aclnn.foreach_addcmul_scalar_list`, and otherwise 161002.
    """

    def __init__(self, message: str, code: int = INVALID_PARAMETER) -> None:
        super().__init__(message)
        self.code = code


class SharedMemory(ArgumentError):
    """Two tensors overlap, and one of them is written."""


@functools.lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    warnings.warn(f"fused_ops: {message}", stacklevel=2)
