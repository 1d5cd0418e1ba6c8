"""Checks that an op gives the result of a clean copy wherever its arrays lie, in every form."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from phloem._base.dtypes import DType, is_float
from phloem._schema.op import Op
from phloem.conformance._arrangement import (
    CHANNELS_LAST,
    DENSE,
    FLIPPED,
    OFFSET,
    PADDED,
    REVERSED,
    ROW_STEPPED,
    STEPPED,
    TRANSPOSED,
    Arrangement,
    StoragePattern,
)
from phloem.conformance._check import Check
from phloem.conformance._problems import ROUNDS, make_formula_problem
from phloem.conformance._sampling import Sample, list_samples
from phloem.conformance._trial import Problem, Trial

_REPEATED = StoragePattern(irregularity="zero strides")
_MISALIGNED = StoragePattern(irregularity="misaligned", guard_size=1)
_SWAPPED = StoragePattern(irregularity="byte-swapped", guard_size=1)

_ARRANGEMENTS = {
    "contiguous": Arrangement(),
    "odd offset": Arrangement((OFFSET,)),
    "transposed": Arrangement((TRANSPOSED,)),
    "channels last": Arrangement((CHANNELS_LAST,)),
    "one operand channels last": Arrangement((CHANNELS_LAST, DENSE)),
    "every other element": Arrangement((STEPPED,)),
    "gaps between rows": Arrangement((PADDED,)),
    "every third block": Arrangement((ROW_STEPPED,)),
    "negative strides": Arrangement((REVERSED,)),
    "unlike layouts": Arrangement((FLIPPED, TRANSPOSED)),
    "one strided operand": Arrangement((DENSE, STEPPED)),
    "zero strides": Arrangement((_REPEATED,)),
    "misaligned": Arrangement((_MISALIGNED,)),
    "byte-swapped": Arrangement((_SWAPPED,)),
    "read-only": Arrangement((StoragePattern(irregularity="read-only"),)),
    "out": Arrangement(out=DENSE),
    "out between guards": Arrangement(out=OFFSET),
    "out with gaps": Arrangement(out=STEPPED),
    "out with gaps between rows": Arrangement((PADDED,), PADDED),
    "out transposed": Arrangement(out=TRANSPOSED),
    "out channels last": Arrangement(out=CHANNELS_LAST),
    "out with negative strides": Arrangement((STEPPED,), REVERSED),
    "out misaligned": Arrangement(out=_MISALIGNED),
    "out byte-swapped": Arrangement(out=_SWAPPED),
    "plain": Arrangement((OFFSET,), OFFSET, form="plain"),
    "pointwise": Arrangement((OFFSET,), form="pointwise"),
    "pointwise with gaps": Arrangement((STEPPED,), form="pointwise"),
    "pointwise transposed": Arrangement((TRANSPOSED,), form="pointwise"),
    "out is the operand": Arrangement(overlap=lambda whole: (whole[1:], whole[1:])),
    "out ahead of the operand": Arrangement(overlap=lambda whole: (whole[:-1], whole[1:])),
    "out behind the operand": Arrangement(overlap=lambda whole: (whole[1:], whole[:-1])),
    "out is the operand reversed": Arrangement(overlap=lambda whole: (whole[1:], whole[:0:-1])),
}
_THREADED = ("transposed", "channels last", "gaps between rows", "out with gaps", "pointwise")
_SMALL, _LARGE = (3, 5, 37), (7, 53, 283)


def check_arrangement(trial: Trial, arrangement: Arrangement, large: bool) -> None:
    """On NumPy arrays and on Tensors."""
    if trial.op.accumulates and arrangement.operands[-1].irregularity in (
        "zero strides",
        "read-only",
    ):
        arrangement = replace(arrangement, out=DENSE)
    for problems in _make_problems(trial, arrangement, large):
        if arrangement.overlap:  # a shortcut that has learned this call must not repeat the next
            trial.check(problems[0], Arrangement(out=DENSE))
        for problem in problems:
            trial.check(problem, arrangement)
        if arrangement.form != "plain" or trial.memory == "host":  # plain never transfers
            for problem in problems:
                trial.check(problem, replace(arrangement, foreign=True))


def _make_problems(trial: Trial, arrangement: Arrangement, large: bool) -> Iterator[list[Problem]]:
    """Calls along the last axis and along an inner one, or those of a typical sample and others."""
    op, repeated = trial.op, _REPEATED in arrangement.operands
    if not op.structured:
        for axis in (-1, 1)[: 1 + ("axis" in op.options)]:
            shape = _LARGE if large else _SMALL
            yield [
                make_formula_problem(trial, round_index, shape, axis, repeated)
                for round_index in ROUNDS
            ]
        return
    applicable = _list_applicable_samples(op, trial.dtype, arrangement, large)
    others = trial.random.permutation(len(applicable))[: 1 if large or not trial.full else 8]
    for index in dict.fromkeys([0, *others] if trial.full and not large else others):
        yield [
            applicable[index].make_problem(trial, round_index, repeated=repeated)
            for round_index in ROUNDS
        ]


def _is_in_place(arrangement: Arrangement) -> bool:
    return arrangement.overlap is not None or arrangement.form == "pointwise"


def _list_applicable_samples(
    op: Op, dtype: DType, arrangement: Arrangement, large: bool
) -> list[Sample]:
    samples = [
        sample for sample in list_samples(op) if sample.is_large == large and sample.size > 1
    ]
    if _is_in_place(arrangement):
        return [sample for sample in samples if sample.can_overwrite(dtype)]
    return samples


def _make_check(name: str, arrangement: Arrangement, large: bool = False) -> Check:
    def applies(op: Op, dtype: DType) -> bool:
        if not is_float(dtype) or (arrangement.form == "pointwise" and not op.overwrites):
            return False
        if op.structured:
            return bool(_list_applicable_samples(op, dtype, arrangement, large))
        return not (
            _is_in_place(arrangement) and (op.reduces or op.result_dtype(dtype, {}) != dtype)
        )

    run = partial(check_arrangement, arrangement=arrangement, large=large)
    return Check(name, run, applies, size="large" if large else "small", on_buffers=True)


CHECKS = [
    *(_make_check(name, arrangement) for name, arrangement in _ARRANGEMENTS.items()),
    *(_make_check(f"{name}, large", _ARRANGEMENTS[name], large=True) for name in _THREADED),
]
