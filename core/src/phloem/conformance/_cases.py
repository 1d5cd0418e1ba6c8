"""Which checks to run on which of a backend's claims."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

from phloem._backends.interface import Backend
from phloem._backends.selection import SCOPE, use
from phloem._base.dtypes import DType, as_dtype, is_float
from phloem._base.errors import DTypeError, ParameterError
from phloem._schema.op import Op
from phloem.conformance import _layouts, _shapes, _structured, _values
from phloem.conformance._arithmetic import require_mpmath
from phloem.conformance._check import Check
from phloem.conformance._claims import can_run, check_settings, split_outputs
from phloem.conformance._lazy import find_lazy_location
from phloem.conformance._trial import Outcome, Trial

Claim: TypeAlias = tuple[Op, DType]

_CHECKS = [*_values.CHECKS, *_shapes.CHECKS, *_structured.CHECKS, *_layouts.CHECKS]
_DTYPES = (
    "float32", "float64", "float16", "bfloat16",
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
)  # fmt: skip


@dataclass(frozen=True)
class Case:
    """One check of one op in one dtype. `str` of it makes a test's id."""

    backend: Backend
    op: Op
    dtype: DType
    check: Check
    full: bool

    def __str__(self) -> str:
        return f"{self.op.name}-{self.dtype}-{self.check.name}"

    def run(self) -> Outcome:
        """Run the case on its backend alone. Its inputs are the same every time."""
        trial = Trial(self.backend, self.op, self.dtype, str(self), self.full)
        with use(self.backend.name):
            self.check.run(trial)
        return trial.outcome

    def verify(self) -> Outcome:
        """Like `run`, but raise `AssertionError` if the case fails."""
        outcome = self.run()
        if outcome.failures:
            raise AssertionError("\n".join([f"{self}:", *outcome.failures]))
        return outcome


def cases(
    backend: str,
    full: bool = False,
    *,
    ops: Iterable[str] | None = None,
    dtypes: Iterable[str] | None = None,
    large: bool = True,
) -> list[Case]:
    """List the cases for all that a backend claims.

    Parameters
    ----------
    backend
        The name of one backend.
    full
        Run each check of shapes and layouts on every op and dtype, where by default they are spread
        round-robin, and add the huge and exhaustive cases.
    ops, dtypes
        Only those with these names.
    large
        If false, leave out each case of more than some thousands of elements or hundreds of calls.

    Returns
    -------
    list of Case
        An op with several outputs has cases for each.

    Raises
    ------
    ParameterError
        If `backend` or one of `ops` is unknown, or a setting of the backend is invalid.
    BackendError
        If the backend is unavailable, or mpmath is not installed.
    """
    require_mpmath()
    registry, name = SCOPE.get().get_registry(), backend.strip().lower()
    if name not in registry.backends:
        raise ParameterError(
            f"there is no backend called {name!r}: `backend` must name one of "
            f"{', '.join(registry.backends)}, and not a selection{registry.format_faults()}"
        )
    tested = registry.get_backend(name)
    claims = [
        (output, dtype)
        for op in _select_ops(ops)
        for dtype in _select_dtypes(dtypes)
        if (is_float(dtype) or dtype.kind in op.keeps) and can_run(tested, op, dtype)
        for output in split_outputs(op)
    ]
    if claims:
        check_settings(tested, *claims[0])
    sizes = ["small", *["large"] * large, *["exhaustive", "huge"] * (large and full)]
    chosen, lazy = [], find_lazy_location(tested)
    for round_index, check in enumerate(_CHECKS):
        if check.size in sizes and not (lazy and check.on_buffers):
            applicable = [claim for claim in claims if check.applies(*claim)]
            if check.reach != "claims" and (not full or check.size == "huge"):
                applicable = list(_sample_claims(applicable, check, round_index))
            chosen += [Case(tested, op, dtype, check, full) for op, dtype in applicable]
    return chosen


def _select_ops(names: Iterable[str] | None) -> list[Op]:
    registry = SCOPE.get().get_registry()
    known = registry.ops
    requested = list(known if names is None else [names] if isinstance(names, str) else names)
    for name in requested:
        if name not in known:
            faults = [f"plugin {f.plugin} was left out: {f.reason}" for f in registry.faults]
            advice = "; ".join([*faults, f"choose from {', '.join(known)}"])
            raise ParameterError(f"there is no op called {name!r}: {advice}")
    return [known[name] for name in dict.fromkeys(requested)]


def _select_dtypes(names: Iterable[str] | None) -> list[DType]:
    if names is not None:
        return list(dict.fromkeys(map(as_dtype, [names] if isinstance(names, str) else names)))
    available = []
    for name in _DTYPES:
        with suppress(DTypeError):  # bfloat16 without ml_dtypes, which the report mentions
            available.append(as_dtype(name))
    return available


def _sample_claims(claims: Sequence[Claim], check: Check, round_index: int) -> Iterator[Claim]:
    """A few of `claims` from each group that `check` must reach: other ones for each `round_index`.

    Each group is tried in its first dtype, and for a small check in one of the others too.
    """
    groups: dict[object, dict[DType, list[Op]]] = {}
    for op, dtype in claims:
        per_op = check.reach == "ops" or op.structured
        kind = (
            op
            if per_op
            else (
                op.roles,
                bool(op.scalars),
                op.kind,
                op.reduces,
                op.result_dtype(dtype, {}) == dtype,
            )
        )
        group = groups.setdefault(kind, {})
        group.setdefault(dtype, []).append(op)
    for index, group in enumerate(groups.values()):
        first, *others = group
        yield group[first][round_index % len(group[first])], first
        if others and check.size == "small":
            dtype = others[(round_index + index) % len(others)]
            yield group[dtype][(round_index + len(group[dtype]) // 2) % len(group[dtype])], dtype
