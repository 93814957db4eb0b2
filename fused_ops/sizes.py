"""Integer arithmetic on sizes."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def power_of_two_below(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def clamp(value: int, least: int, greatest: int) -> int:
    return max(least, min(value, greatest))
