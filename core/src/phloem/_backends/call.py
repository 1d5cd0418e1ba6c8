"""One checked call of an op."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from phloem._base.dtypes import DType
from phloem._base.fork_safety import cached_property
from phloem._base.shapes import Shape, broadcast_shapes
from phloem._device.location import Location
from phloem._schema.op import FIXED_DTYPES, Op
from phloem.formula import Formula, Role

_BROADCASTING = (Role.VALUES, Role.CONDITION)


@dataclass(eq=False)
class Call:
    """A checked call, without its data: all that a backend needs to choose a kernel."""

    op: Op
    dtype: DType
    """The dtype that it works in. Unless the backend `supports_storage`, that of the array operands
    that hold values, and for most ops of the result."""
    shapes: tuple[Shape | None, ...]
    """Each operand's shape. None stands for a Python number, which an operand can be if the op is
    elementwise or the operand has a default."""
    options: Mapping[str, Any]
    """Normalised, as `axis` is to a sorted tuple of non-negative axes. The op's rule may add what
    it worked out, such as `windows`."""
    result_shape: Shape
    """The shape of the first output."""
    location: Location
    _: KW_ONLY
    other_result_shapes: tuple[Shape, ...] = ()
    stored_dtypes: Mapping[int, DType] = field(default_factory=dict)
    """The arrays that the kernel takes in a dtype of their own, by their index among the operands
    and then the outputs. `dtypes` and `result_dtypes` include them."""
    result_shapes: tuple[Shape, ...] = field(init=False, repr=False)
    """Each output's shape."""

    def __post_init__(self) -> None:
        self.result_shapes = (self.result_shape, *self.other_result_shapes)

    @cached_property
    def formula(self) -> Formula:
        """The op's formula, for this dtype and these options."""
        return self.op.formula(self.dtype, self.options)

    @cached_property
    def space(self) -> Shape:
        """The indices that a formula visits. Its operands broadcast to this shape."""
        if not self.op.reduces:
            return self.result_shapes[self.op.reduced_outputs.index(False)]
        pairs = zip(self.shapes, self.op.roles, strict=True)
        space = broadcast_shapes([shape or () for shape, role in pairs if role in _BROADCASTING])
        assert space is not None
        return space

    @cached_property
    def dtypes(self) -> tuple[DType, ...]:
        """Each operand's dtype: bool for a condition, int64 for indices, and usually `dtype`."""
        if self.op.takes_only_values:
            return self._apply_stored((self.dtype,) * len(self.shapes), 0)
        slots = self.op.slots(len(self.shapes))
        return self._apply_stored([FIXED_DTYPES.get(role, self.dtype) for _, role in slots], 0)

    @cached_property
    def result_dtypes(self) -> tuple[DType, ...]:
        """Each output's dtype."""
        return self._apply_stored(self.op.infer_dtypes(self.dtype, self.options), len(self.shapes))

    @property
    def result_dtype(self) -> DType:
        """The dtype of the first output."""
        return self.result_dtypes[0]

    def _apply_stored(self, dtypes: Any, start: int) -> tuple[DType, ...]:
        if self.stored_dtypes:
            dtypes = [self.stored_dtypes.get(*pair) for pair in enumerate(dtypes, start)]
        return tuple(dtypes)
