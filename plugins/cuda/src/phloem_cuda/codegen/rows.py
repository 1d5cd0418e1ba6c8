"""Plans for row formulas: csrc/rows.cu if a row fits in registers, and otherwise split_rows.cu."""

from typing import NamedTuple

from phloem.plugin import ceil_div, next_power_of_two, round_up
from phloem_cuda.codegen.operands import FormulaOperands
from phloem_cuda.codegen.plan import (
    VECTOR_BYTES,
    LaunchPlan,
    LaunchStep,
    count_iterations,
    needs_index64,
    pack_geometry,
    vectorize_loops,
)

WARP_SIZE = 32
MIN_THREADS = 128
PREFERRED_THREADS = 256
"""A row is split over a cluster before its blocks grow past this."""
MAX_THREADS = 512
REGISTER_BYTES = 128
"""How much of its rows a thread holds, counted in the compute dtype."""
CACHE_LINE_BYTES = 128
"""The preferred size of a coalesced load, when adjacent threads handle different rows."""
SECTOR_BYTES = 32
"""The minimum size of such a load."""
MIN_UNALIGNED_LENGTH = 256
"""Shorter rows that start off a vector boundary are read with scalar loads."""
SPLIT_BLOCKS = 2048
"""The target grid size of split_rows.cu."""
MAX_SPECIALIZED_PASSES = 4
"""With more passes, one kernel serves all launches of split_rows.cu: compile time stays linear."""
MAX_SHARED_BYTES = 48 * 1024
"""What a block can have on every GPU, with no opt-in."""


class BlockShape(NamedTuple):
    """`group_count` groups of `group_size` threads, each with `items` vectors of a row.

    `splits` blocks share each row.
    """

    group_size: int
    group_count: int
    splits: int
    items: int


def plan_rows(operands: FormulaOperands, max_cluster_size: int) -> LaunchPlan:
    """The plan of a row formula, with clusters of at most `max_cluster_size` blocks."""
    planner = _RowPlanner(operands)
    block = planner.choose_resident_block(max_cluster_size)
    return planner.plan_resident(block) if block else planner.plan_split()


class _RowPlanner:
    def __init__(self, operands: FormulaOperands) -> None:
        self.operands = operands
        kept, reduced = operands.kept, operands.reduced
        self.term_counts = [len(group) for group in operands.formula.passes]
        self.real_bytes = operands.real.itemsize
        self.length = count_iterations(reduced)
        self.index64 = needs_index64(kept + reduced)
        row_stride, element_stride = (abs(x[-1].strides[operands.primary]) for x in (kept, reduced))
        self.across_rows = 0 < row_stride < element_stride or self.length == 1

        *outer, self.inner = reduced + kept if self.across_rows else kept + reduced
        width = operands.max_width
        if self.across_rows:  # each lane has its own accumulators
            width = min(width, VECTOR_BYTES // self.real_bytes)
        aligned = self.inner.length % width == 0 and operands.can_vectorize(
            self.inner, outer, width
        )
        contiguous = [i for i in operands.in_memory if self.inner.strides[i]]
        self.unaligned_rows = (
            not (aligned or self.across_rows)
            and len(reduced) == 1
            and self.length >= MIN_UNALIGNED_LENGTH
            and operands.primary in contiguous
            and all(self.inner.strides[i] in (0, 1) for i in operands.per_element)
            and len({operands.get_misalignments(i, outer, width) for i in contiguous}) == 1
        )
        self.width = width if aligned or self.unaligned_rows else 1
        self.rows = vectorize_loops(kept, self.width) if self.across_rows else kept
        self.reduced = reduced if self.across_rows else vectorize_loops(reduced, self.width)

        live_values = max(len(operands.preloaded), operands.code.live_value_count, 1)
        items = REGISTER_BYTES // (self.real_bytes * self.width * live_values)
        self.max_items = max(min(items, 16 if len(reduced) == 1 else 4), 1)  # offsets use registers

    def count_lanes(self, load_bytes: int) -> int:
        """How many adjacent threads, each on different rows, load `load_bytes` together."""
        if not self.across_rows:
            return 1
        lanes = load_bytes // (self.width * self.operands.primary_itemsize)
        return min(lanes, next_power_of_two(self.rows[-1].length), WARP_SIZE)

    def choose_resident_block(self, max_cluster_size: int) -> BlockShape | None:
        """A block shape that keeps whole rows in registers, or None if they are too long."""
        vectors = count_iterations(self.reduced)
        size = max(ceil_div(vectors, self.max_items), 2 * self.width if self.unaligned_rows else 1)
        if not self.across_rows:  # enough threads to load whole sectors
            size = max(size, min(ceil_div(vectors, 4), 8))
        lanes = self.count_lanes(CACHE_LINE_BYTES)
        while size * lanes > MAX_THREADS * max_cluster_size:
            if lanes <= self.count_lanes(SECTOR_BYTES):
                return None
            lanes //= 2
        splits = next_power_of_two(ceil_div(size * lanes, PREFERRED_THREADS))
        splits = min(splits, max_cluster_size)
        size = max(ceil_div(size, splits), splits)  # one thread sends the partials to each block
        size = min(next_power_of_two(size), round_up(size, WARP_SIZE // lanes))
        group_count = max(lanes, next_power_of_two(MIN_THREADS // size + 1) // 2)
        items = max(ceil_div(vectors, size * splits), 1)
        items = min(round_up(items, ceil_div(self.max_items, 4)), self.max_items)
        return BlockShape(size, group_count, splits, items)

    def plan_resident(self, block: BlockShape) -> LaunchPlan:
        pass_count = len(self.term_counts)
        step = self.make_step("rows.cu", block, block.splits, pass_count, THREADS=MAX_THREADS)
        return self.make_plan(block, [step._replace(extra_geometry=self.pack_pass(0))], 0)

    def plan_split(self) -> LaunchPlan:
        group_count = self.count_lanes(WARP_SIZE * VECTOR_BYTES)
        size, items = PREFERRED_THREADS // group_count, max(self.max_items // 2, 1)
        tiles = ceil_div(count_iterations(self.reduced), size * items)
        splits = ceil_div(SPLIT_BLOCKS, ceil_div(count_iterations(self.rows), group_count))
        block = BlockShape(size, group_count, min(splits, tiles, 16 * size), items)

        def make_split_step(pass_macro: int | str, pass_count: int, min_blocks: int) -> LaunchStep:
            macros = {"THREADS": PREFERRED_THREADS, "MIN_BLOCKS": min_blocks, "PASS": pass_macro}
            return self.make_step("split_rows.cu", block, 1, pass_count, **macros)

        last = len(self.term_counts)
        if last <= MAX_SPECIALIZED_PASSES:
            accumulator_bytes = max(self.term_counts, default=0) * self.get_accumulator_bytes()
            blocks = 2 if accumulator_bytes <= REGISTER_BYTES // 2 else 1
            steps = [
                make_split_step(index, min(index + 1, last), blocks) for index in range(last + 1)
            ]
        else:
            steps = [make_split_step("geometry.pass", last, 1)] * (last + 1)
        steps = [step._replace(extra_geometry=self.pack_pass(i)) for i, step in enumerate(steps)]
        if not self.operands.has_element_outputs:
            steps[-1] = steps[-1]._replace(blocks=steps[-1].blocks // block.splits)
        partial_count = sum(self.term_counts) * block.splits * count_iterations(self.rows)
        return self.make_plan(block, steps, self.get_accumulator_bytes() * partial_count)

    def pack_pass(self, index: int) -> bytes:
        return pack_geometry([], [index], self.index64)

    def get_accumulator_bytes(self) -> int:
        """The size of a thread's accumulators for one reduction."""
        return self.real_bytes * (self.width if self.across_rows else 1)

    def plan_shared_memory(self, block: BlockShape, cluster_size: int) -> tuple[int, int]:
        """The reductions per round of an all-reduce, and the size of its one or two buffers."""
        group_count = block.group_count
        size_in_warp = max(WARP_SIZE // group_count, 1) if self.across_rows else WARP_SIZE
        warps = ceil_div(block.group_size, size_in_warp)
        slot_count = group_count * sum(count for count in (warps, cluster_size) if count > 1)
        term_bytes = slot_count * self.get_accumulator_bytes()
        round_terms = max(self.term_counts, default=1)
        if 2 * round_terms * term_bytes > MAX_SHARED_BYTES:
            round_terms = MAX_SHARED_BYTES // (2 * term_bytes)
        rounds = sum(ceil_div(count, round_terms) for count in self.term_counts)
        return round_terms, min(rounds, 2) * round_terms * term_bytes

    def make_step(
        self,
        template: str,
        block: BlockShape,
        cluster_size: int,
        pass_count: int,
        **macros: int | str,
    ) -> LaunchStep:
        size, group_count, operands = block.group_size, block.group_count, self.operands
        round_terms, shared_bytes = self.plan_shared_memory(block, cluster_size)
        variant = operands.make_variant(
            template,
            self.inner,
            self.width,
            ACROSS_ROWS=self.across_rows,
            UNALIGNED_ROWS=self.unaligned_rows,
            PRIMARY=operands.format_operand(operands.primary),
            KEPT=len(self.rows),
            REDUCED=len(self.reduced),
            ITEMS=block.items,
            INDEX64=self.index64,
            CLUSTER=cluster_size,
            ROUND_TERMS=round_terms,
            PASS_LIST=", ".join(f"Pass<{index}>" for index in range(pass_count)),
            **macros,
        )
        blocks = ceil_div(count_iterations(self.rows), group_count) * block.splits
        threads = (group_count, size) if self.across_rows else (size, group_count)
        return LaunchStep(variant, blocks, threads, shared_bytes)

    def make_plan(
        self, block: BlockShape, steps: list[LaunchStep], workspace_bytes: int
    ) -> LaunchPlan:
        fields = [self.length, block.splits]
        geometry = pack_geometry([self.rows, self.reduced], fields, self.index64)
        return LaunchPlan(tuple(steps), self.operands.argument_format, geometry, workspace_bytes)
