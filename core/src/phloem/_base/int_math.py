"""Integer arithmetic for planning kernels."""


def ceil_div(dividend: int, divisor: int) -> int:
    """`dividend / divisor`, rounded up.

    >>> ceil_div(7, 2), ceil_div(8, 2)
    (4, 4)
    """
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    """The smallest multiple of `multiple` that is at least `value`.

    >>> round_up(33, 16)
    48
    """
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    """The smallest power of two that is at least `value`.

    >>> [next_power_of_two(value) for value in (0, 1, 5, 8)]
    [1, 1, 8, 8]
    """
    return 1 << max(value - 1, 0).bit_length()
