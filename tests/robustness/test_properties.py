"""Seeded random calls. The conformance suite varies one thing at a time; these vary all at once.

The answers and tolerances are the suite's: mpmath for formulas, float64 for the structured ops.
"""

import math
from collections import defaultdict
from contextlib import suppress

import numpy as np
import pytest

import phloem as ph
from phloem._backends.registry import get_installed_registry
from phloem._base.dtypes import FLOATS, as_dtype
from phloem.conformance import _problems, _sampling
from phloem.conformance._arrangement import Arrangement, StoragePattern
from phloem.conformance._claims import split_outputs
from phloem.conformance._trial import Trial, find_overwritable_operands

OPS = [view for op in ph.ops.declared() if op.name != "pool" for view in split_outputs(op)]
OPS += [op for op in OPS if not op.elementwise]  # these have more ways to go wrong
LENGTHS = [1, 1, 2, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 67, 130]
OVERLAPS = [
    lambda whole: (whole[1:], whole[1:]),
    lambda whole: (whole[:-1], whole[1:]),
    lambda whole: (whole[1:], whole[:-1]),
    lambda whole: (whole[1:], whole[:0:-1]),
]


def choose_one(random, options):
    return options[random.integers(len(options))]


def draw_storage(random):
    """Axes in any order, each with any step and gap."""
    keys = random.random(8) if random.random() < 0.5 else np.arange(8)
    steps, gaps = random.choice([1, 1, 1, 1, -1, 2, -3], 8), random.choice([0, 0, 0, 1, 5], 8)

    def get_buffer_shape(shape):
        order = np.argsort(keys[: len(shape)])
        return tuple(int(shape[i] * abs(steps[n]) + gaps[n]) for n, i in enumerate(order))

    def select_view(whole):
        inner = whole[tuple(slice(int(gap), None) for gap in gaps[: whole.ndim])]
        stepped = inner[tuple(slice(None, None, int(step)) for step in steps[: whole.ndim])]
        return stepped.transpose(np.argsort(np.argsort(keys[: whole.ndim])).tolist())

    quirk = choose_one(random, ["misaligned", "byte-swapped", *[""] * 14])
    return StoragePattern(get_buffer_shape, select_view, int(random.integers(1, 70)), quirk)


def draw_shape(random, max_size):
    while math.prod(shape := random.choice(LENGTHS, random.integers(1, 6)).tolist()) > max_size:
        pass
    return tuple(shape)


def make_elementwise_problems(trial):
    op, random = trial.op, trial.random
    shapes = [shape := draw_shape(random, 100_000)] * len(op.operands)
    if op.rule is ph.add.op.rule:
        for index in range(1, len(shapes)):
            thinned = np.where(random.random(len(shape)) < 0.3, 1, shape).tolist()
            shapes[index] = tuple(thinned[choose_one(random, [0, 0, 1]) :])
    return [
        _problems.make_elementwise_problem(trial, round_name, shapes)
        for round_name in _problems.ROUNDS
    ]


def make_row_problems(trial):
    op, random = trial.op, trial.random
    while True:
        shape = draw_shape(random, 100_000)
        axes = random.permutation(len(shape))[: random.integers(1, 3)].tolist()
        rows = _problems.Rows(shape, tuple(axes), bool(random.integers(2)))
        if rows.length <= 300 and rows.is_valid_for(op):  # mpmath is slow
            return [
                _problems.make_row_problem(trial, round_name, rows)
                for round_name in _problems.ROUNDS
            ]


def make_structured_problems(trial):
    """A declared sample with its ranges drawn, or with each length swapped for another."""
    op, random = trial.op, trial.random
    small = [sample for sample in _sampling.list_samples(op) if not sample.is_large]
    sample = choose_one(random, small)
    if _sampling.list_random_samples(op) and random.random() < 0.5:
        sample = _sampling.draw_sample(
            op, choose_one(random, _sampling.list_random_samples(op)), random
        )
    elif not op.variadic:
        names = (*op.operands, *(_sampling.find_primal(op) or (op,))[0].operands)
        for _ in range(50):
            lengths = defaultdict(lambda: choose_one(random, LENGTHS))
            shapes = {
                n: tuple(lengths[i] for i in s) for n, s in sample.arguments.items() if n in names
            }
            with suppress(ph.PhloemError):
                if not (other := _sampling.Sample(op, sample.arguments | shapes)).is_large:
                    sample = other
                    break
    return [sample.make_problem(trial, round_name) for round_name in _problems.ROUNDS]


def list_failures(backend, seed):
    random = np.random.default_rng(seed)
    op, dtype = choose_one(random, OPS), as_dtype(choose_one(random, [*FLOATS, "float32"]))
    trial = Trial(get_installed_registry().get_backend(backend), op, dtype, str(seed), full=False)
    random = trial.random
    formulas = make_elementwise_problems if op.elementwise else make_row_problems
    problems = (make_structured_problems if op.structured else formulas)(trial)
    first = problems[0]
    aliases = first.expected.ndim and find_overwritable_operands(
        first, trial.result_dtype(first.parameters)
    )
    arrangement = Arrangement(
        tuple(draw_storage(random) for _ in first.operands),
        out=draw_storage(random) if random.random() < 0.5 else None,
        overlap=choose_one(random, OVERLAPS) if aliases and random.random() < 0.3 else None,
        foreign=random.random() < 0.3,
    )
    for problem in problems:  # the second may take the shortcut that the first cached
        trial.check(problem, arrangement)
    outcome = trial.outcome
    assert outcome.calls or outcome.failures, (seed, op, outcome.declines)
    return [f"seed {seed}: {failure}" for failure in outcome.failures]


@pytest.mark.parametrize(
    "seeds",
    [
        range(40),
        *(pytest.param(range(n, n + 500), marks=pytest.mark.full) for n in (40, 540, 1040)),
    ],
    ids=str,
)
def test_random_calls(backend, seeds):
    assert not [failure for seed in seeds for failure in list_failures(backend, seed)]
