"""The bytes that arrays span, for shortcuts that test overlap by comparing addresses."""

from phloem._device.location import Array


def get_byte_extent(array: Array) -> tuple[int, int]:
    """The first and the last byte of a non-empty array, counted from its element at index 0.

    >>> get_byte_extent(np.ones(3, "float32")[::-1])
    (-8, 3)
    """
    first, last = 0, array.dtype.itemsize - 1
    for length, stride in zip(array.shape, array.strides, strict=True):
        if stride < 0:
            first += (length - 1) * stride
        else:
            last += (length - 1) * stride
    return first, last


def get_overlap_range(operand: Array, out: Array, in_place: bool) -> tuple[int, int, bool]:
    """Where an array with the layout of `out` may overlap one with the layout of `operand`.

    Parameters
    ----------
    operand, out
        Only their shapes, strides and dtypes matter.
    in_place
        The op's `in_place`.

    Returns
    -------
    min_offset, max_offset : int
        The inclusive range of `address(out) - address(operand)` in which they may overlap.
    may_coincide : bool
        Whether a kernel takes them nonetheless at an offset of 0, where they are the same array.
    """
    (first, last), (out_first, out_last) = get_byte_extent(operand), get_byte_extent(out)
    same = (operand.shape, operand.strides, operand.dtype) == (out.shape, out.strides, out.dtype)
    return first - out_last, last - out_first, in_place and same
