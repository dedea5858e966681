"""Integer arithmetic for host code."""


def cdiv(numerator: int, denominator: int) -> int:
    """`numerator / denominator`, rounded up."""
    return -(-numerator // denominator)


def next_power_of_2(value: int) -> int:
    """The smallest power of two that is at least `value`, which must be positive."""
    return 1 << (value - 1).bit_length()


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple
