import numpy as np


class Fault(RuntimeError):
    """The kernel did something that would crash on the chip, or give undefined results."""


class Unsupported(NotImplementedError):
    """The code uses something that is not modelled. An executor never guesses."""


def require(is_good, problem, addresses):
    """`addresses` broadcasts against `is_good`."""
    if not is_good.all():
        bad = np.broadcast_to(addresses, is_good.shape)[~is_good]
        raise Fault(f"{problem}, at {int(bad[0]):#x} and {bad.size - 1} more")
