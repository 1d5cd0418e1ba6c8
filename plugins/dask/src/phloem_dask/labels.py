"""The axes along which each op can be split into independent calls.

As in `einsum`, axes with equal labels correspond, and a label that the result lacks is summed over.
An axis labelled `WHOLE` must be in one chunk.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import phloem as ph
from phloem.plugin import Call, KernelTable, Role

WHOLE = None
Labels: TypeAlias = tuple[int | None, ...]
_INNER, _COLUMNS = 100, 101  # larger than any axis index


class Signature(NamedTuple):
    """The labels of each operand's axes, and of the result's."""

    operands: Sequence[Labels]
    result: Labels


def label_axes(rank: int, whole_axes: Sequence[int] = ()) -> Labels:
    """Label each axis with its index, or with `WHOLE` if it is in `whole_axes`."""
    return tuple(WHOLE if axis in whole_axes else axis for axis in range(rank))


def _get_ranks(call: Call) -> list[int]:
    return [len(shape or ()) for shape in call.shapes]


def _take_last(labels: Labels, count: int) -> Labels:
    return labels[len(labels) - count :]


def label_formula(call: Call, whole_axes: Sequence[int]) -> Signature:
    """Label a formula's operands with the axes of `call.space`, all of which `result` lists."""
    space = label_axes(len(call.space), whole_axes)
    spans = {Role.PER_ROW: label_rows(call, space), Role.PER_CHANNEL: space[1:2]}
    pairs = zip(call.op.roles, _get_ranks(call), strict=True)
    return Signature([_take_last(spans.get(role, space), rank) for role, rank in pairs], space)


def label_rows(call: Call, space: Labels) -> Labels:
    """Label an array that has one value for each row, given the labels of `call.space`."""
    removed_axes = () if call.options.get("keepdims") else call.options.get("axis", ())
    return tuple(label for axis, label in enumerate(space) if axis not in removed_axes)


def _create_uniform_labeller(whole_axes: slice) -> Callable[[Call], Signature]:
    """Return the labeller of an op whose operands and result have the same axes."""

    def label_call(call: Call) -> Signature:
        rank = len(call.result_shape)
        labels = label_axes(rank, range(rank)[whole_axes])
        return Signature([labels] * len(call.shapes), labels)

    return label_call


def _label_conv(call: Call) -> Signature:
    filters = (WHOLE,) * len(call.result_shape)
    batch = (0, *filters[1:])
    labels = {"x": batch, "dy": batch, "w": filters, "bias": (WHOLE,)}
    result = batch if "w" in call.op.operands else filters
    return Signature([labels[name] for name in call.op.operands], result)


def _label_matmul(call: Call) -> Signature:
    a, b = _get_ranks(call)
    batch = label_axes(max(a, b, 2) - 2)
    rows, columns = (len(batch),) * (a > 1), (_COLUMNS,) * (b > 1)
    operands = [_take_last((*batch, *rows, _INNER), a), _take_last((*batch, _INNER, *columns), b)]
    return Signature(operands, (*batch, *rows, *columns))


def _label_gather(call: Call, source: Labels, indices: Labels, gathered: Labels) -> Signature:
    if call.op.forward:
        return Signature([source, gathered, indices], source)
    return Signature([source, indices], gathered)


def _label_embedding(call: Call) -> Signature:
    table, *_, indices = _get_ranks(call)
    gathered = label_axes(indices + table - 1)
    return _label_gather(call, (WHOLE, *gathered[indices:]), gathered[:indices], gathered)


def _label_take(call: Call) -> Signature:
    shape = call.shapes[0] or ()
    gathered = label_axes(len(shape))
    broadcast_axes = [axis for axis, length in enumerate(shape) if length == 1]
    return _label_gather(
        call, label_axes(len(shape), [call.options["axis"], *broadcast_axes]), gathered, gathered
    )


def _label_loss(call: Call) -> Signature:
    logits = label_axes(_get_ranks(call)[0], [call.options["axis"]])
    rows = tuple(label for label in logits if label is not WHOLE)
    if call.op.forward:
        return Signature([logits, rows, _take_last(rows, _get_ranks(call)[2])], logits)
    return Signature([logits, rows], rows if call.options["reduction"] == "none" else ())


def _label_argmax(call: Call) -> Signature:
    labels = label_axes(_get_ranks(call)[0], call.options["axis"])
    kept = tuple(label for label in labels if label is not WHOLE)
    return Signature([labels], labels if call.options["keepdims"] else kept)


_label_copy, _label_pooling = map(_create_uniform_labeller, (slice(0), slice(2, None)))
LABELLERS: KernelTable[Callable[[Call], Signature]] = KernelTable(
    {
        (ph.contiguous, ph.contiguous_grad, ph.cast, ph.cast_grad, ph.concat): _label_copy,
        (ph.max_pool, ph.max_pool_grad, ph.avg_pool, ph.avg_pool_grad, ph.pool): _label_pooling,
        (ph.max_pool_with_indices, ph.max_pool_grad_from_indices): _label_pooling,
        (ph.lrn, ph.lrn_grad): _create_uniform_labeller(slice(1, 2)),
        (ph.dropout, ph.dropout_grad): _create_uniform_labeller(slice(1, None)),
        (ph.conv, ph.conv_grad_data, ph.conv_grad_filter): _label_conv,
        ph.matmul: _label_matmul,
        (ph.embedding, ph.embedding_grad): _label_embedding,
        (ph.take_along_axis, ph.take_along_axis_grad): _label_take,
        (ph.cross_entropy, ph.cross_entropy_grad): _label_loss,
        ph.argmax: _label_argmax,
    }
)
"""The structured ops that the backend supports."""
