"""What planning needs to know about a chip, whether or not it is present."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    backend: str
    name: str  # also names the chip's tuned table
    arch: str = ""  # the compiler's name for it
    cores: int = 1  # multiprocessors, vector cores or CPU cores
