"""What planning needs to know about a chip, whether or not it is present."""

from dataclasses import dataclass

BACKENDS = ("ascend", "gpu", "interpreter", "torch")


@dataclass(frozen=True)
class Target:
    backend: str
    name: str  # also names the chip's tuned table
    arch: str = ""  # the compiler's name for it
    cores: int = 1  # multiprocessors, or vector cores

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def is_ascend_950(self) -> bool:
        return self.arch.startswith("Ascend950")

    @property
    def warp_size(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def max_grid(self) -> int:
        if self.backend == "ascend":
            return 65535
        # AMD counts a grid in threads, in 32 bits.
        return 2**21 if self.is_amd else 2**31 - 1

    @property
    def buffer_bytes(self) -> int:
        """Ascend's unified buffer, or the shared memory that a GPU program can count on."""
        if self.backend == "ascend":
            return (248 if self.is_ascend_950 else 192) * 1024
        return (160 if self.arch in ("sm_80", "sm_90", "sm_100") else 64) * 1024


INTERPRETER = Target("interpreter", "interpreter")
TORCH = Target("torch", "torch")
