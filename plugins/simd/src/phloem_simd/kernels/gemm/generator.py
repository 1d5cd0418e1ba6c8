"""Generates the GEMM task. An item is one split-K chunk of one block of the result.

Blocked summation bounds the rounding error at any depth: kc products are summed in registers,
`FLUSH_INTERVAL` such sums in the block's accumulators, and those in float64. With split-K, a second
stage reduces the chunks' partial sums.
"""

from typing import TypeAlias

from phloem_simd.codegen.ir import F64, Value, Variable
from phloem_simd.kernels.formula_kernels import cache_kernel
from phloem_simd.kernels.gemm.block import MAX_ACCUMULATOR_BYTES, Block
from phloem_simd.kernels.gemm.contraction import Variant
from phloem_simd.kernels.gemm.direct import AxpyMethod, DotMethod
from phloem_simd.kernels.gemm.packed import PackedMethod
from phloem_simd.runtime.task_abi import CompiledTask, Task
from phloem_simd.runtime.workspace import acquire_workspace

FLUSH_INTERVAL = 128
"""The number of kc ranges after which the accumulators are added to the float64 sums."""
_Method: TypeAlias = PackedMethod | AxpyMethod | DotMethod
_METHODS: dict[str, type[_Method]] = {"packed": PackedMethod, "axpy": AxpyMethod, "dot": DotMethod}


@cache_kernel
def compile_kernel(variant: Variant) -> CompiledTask:
    """Compile the task for `variant`."""
    task = Task(variant.format, [False, False] + [variant.bias == "number"] * bool(variant.bias))
    code, element_type = task.code, variant.format.computed
    split_k, block_size = task.load_field("split_k"), task.load_field("block_size")
    with acquire_workspace(code) as workspace:
        block = Block(task, workspace, variant)
        method = _METHODS[variant.method](block)
        capacity = MAX_ACCUMULATOR_BYTES * 8 // element_type.bits
        accumulators = workspace.allocate_array(element_type, capacity)
        float64_sums = workspace.allocate_array(F64, capacity)
        partial_sums = task.scratch.as_pointer(element_type)
        with code.for_range(task.first, task.last) as item:
            chunk, index = item % split_k, item // split_k
            with code.if_then((task.stage == 0) | (chunk == 0)):
                for table in (block.rows, block.columns):
                    size = task.load_field(f"{table.name}.block")
                    block_count = (table.trip_count + size - 1) // size
                    start, index = index % block_count * size, index // block_count
                    table.set_range(start, size.min(table.trip_count - start))
                block.select_batch(
                    index,
                    (split_k == 1).select(accumulators, partial_sums.offset_by(item * block_size)),
                )
                with code.if_then(task.stage == 0):
                    _accumulate_chunk(block, method, chunk, float64_sums)
                with code.if_then(task.stage == 1):
                    _reduce_partial_sums(block, split_k, block_size)
                is_complete = (split_k == 1) | (task.stage == 1)
                with code.if_then(is_complete & (task.load_field("accumulates_in_result") == 0)):
                    block.store_result()
    return task.compile()


def _accumulate_chunk(block: Block, method: _Method, chunk: Value, float64_sums: Value) -> None:
    code, lanes, task = block.code, block.lanes, block.task
    kc, chunk_depth = task.load_field("depth.block"), task.load_field("chunk_depth")
    k_start = chunk * chunk_depth
    k_stop = (chunk * chunk_depth + chunk_depth).min(block.depth.trip_count)
    range_count = Variable(k_start.constant_like(0))
    block.load_bias(chunk == 0)
    # A depth of 0 still takes one iteration, which stores the bias.
    with code.for_range(k_start, k_stop.max(k_start + 1), kc) as k:
        block.depth.set_range(k, kc.min(k_stop - k))
        method.accumulate_products(k == k_start)
        range_count.value += 1
        is_last, flush_is_due = k + kc >= k_stop, range_count.value % FLUSH_INTERVAL == 0
        has_flushed = range_count.value > FLUSH_INTERVAL
        with (
            code.if_then(is_last.select(has_flushed, flush_is_due)),
            block.loop_over_accumulators() as offset,
        ):
            accumulator, total = (
                block.accumulators.offset_by(offset),
                float64_sums.offset_by(offset),
            )
            previous = has_flushed.select(total.load(lanes), 0)
            value = previous + accumulator.load(lanes).convert_to(F64)
            total.store(value)
            accumulator.store(is_last.select(value.convert_to(block.element_type), 0))


def _reduce_partial_sums(block: Block, split_k: Value, block_size: Value) -> None:
    """Add the other chunks' partial sums, which follow in memory, to those of chunk 0."""
    with block.code.for_range(1, split_k) as chunk, block.loop_over_accumulators() as offset:
        total = block.accumulators.offset_by(offset)
        total.store(total.load(block.lanes) + total.offset_by(chunk * block_size).load(block.lanes))
