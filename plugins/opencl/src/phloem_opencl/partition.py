"""The assignment of rows to work-items, as kernels/partition.cl takes it."""

from typing import NamedTuple

from phloem.plugin import Loops, ceil_div, next_power_of_two
from phloem_opencl.launch import count_iterations

MIN_ELEMENTS_PER_THREAD = 8
"""A row gets fewer work-items if each would process fewer elements than this."""
MIN_SEGMENT_STEPS = 32
"""A row gets fewer segments if each work-item would process fewer elements than this."""
MIN_INTERLEAVED_ROWS = 32
"""The minimum number of rows in a work-group, if consecutive addresses are in different rows."""
TARGET_GROUP_COUNT = 1024
"""Enough work-groups to fill a device. It is fixed, so that the order of a sum is too."""


class Partition(NamedTuple):
    """The struct `Partition`, field by field."""

    row_count: int
    row_length: int
    threads_per_row: int
    thread_stride: int
    segment_count: int
    segment_length: int
    groups_per_segment: int


def partition_rows(loop_nests: Loops, group_size: int) -> Partition:
    """Choose the work-items for each row, and split rows into segments if they are few and long."""
    row_count, row_length = map(count_iterations, loop_nests)
    min_rows = min(next_power_of_two(row_count), MIN_INTERLEAVED_ROWS, group_size)
    max_threads = group_size // min_rows if loop_nests.across else group_size
    threads = min(next_power_of_two(ceil_div(row_length, MIN_ELEMENTS_PER_THREAD)), max_threads)
    rows_per_group = group_size // threads
    group_count, steps = ceil_div(row_count, rows_per_group), ceil_div(row_length, threads)
    max_segments = MIN_SEGMENT_STEPS * threads  # each segment reads the partial totals of all
    segments = min(TARGET_GROUP_COUNT // group_count, steps // MIN_SEGMENT_STEPS, max_segments) or 1
    return Partition(
        row_count,
        row_length,
        threads_per_row=threads,
        thread_stride=rows_per_group if loop_nests.across else 1,
        segment_count=segments,
        segment_length=ceil_div(steps, segments) * threads,
        groups_per_segment=group_count,
    )
