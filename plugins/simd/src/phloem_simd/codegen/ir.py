"""A small typed layer over LLVM IR: values with operators, and `with` blocks for control flow.

No other module emits raw IR. It is emitted as text, which is several times faster than
`llvmlite.ir` and so shortens a kernel's first call.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np


class Type(NamedTuple):
    """A scalar, or a vector of `lanes` of them."""

    scalar: str
    lanes: int = 0

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.scalar}>" if self.lanes else self.scalar

    def __call__(self, lanes: int) -> "Type":
        return Type(self.scalar, lanes)

    @property
    def is_float(self) -> bool:
        return self.scalar in _FLOAT_BITS

    @property
    def bits(self) -> int:
        return 64 if self.scalar == "ptr" else _FLOAT_BITS.get(self.scalar) or int(self.scalar[1:])

    @property
    def suffix(self) -> str:
        """This type as it appears in the name of an overloaded intrinsic."""
        scalar = "p0" if self.scalar == "ptr" else f"{'f' if self.is_float else 'i'}{self.bits}"
        return f"v{self.lanes}{scalar}" if self.lanes else scalar


_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}
VOID, PTR, F16, F32, F64 = map(Type, ("void", "ptr", "half", "float", "double"))
I1, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))

ValueLike: TypeAlias = "Value | float"


def _make_operator(integer: str, floating: str = "", swap: bool = False) -> Callable[..., "Value"]:
    def emit_operation(self: "Value", other: ValueLike) -> "Value":
        a, b = self.code.to_values(other, self) if swap else self.code.to_values(self, other)
        name = floating if a.type.is_float else integer
        result = I1(a.type.lanes) if "cmp" in name else a.type
        return self.code.emit_value(result, f"{name} {a}, {b.name}")

    return emit_operation


class Value:
    """An SSA value. Integers are signed, but `>>`, `//` and `%` take them as unsigned."""

    def __init__(self, code: "Function", type: Type, name: str, pointee: Type = I8) -> None:
        self.code, self.type, self.name, self.pointee = code, type, name, pointee

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _make_operator("add", "fadd")
    __mul__ = __rmul__ = _make_operator("mul", "fmul")
    __sub__, __rsub__ = _make_operator("sub", "fsub"), _make_operator("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _make_operator("", "fdiv"), _make_operator("", "fdiv", swap=True)
    __floordiv__, __mod__ = _make_operator("udiv"), _make_operator("urem")
    __and__, __or__, __xor__ = _make_operator("and"), _make_operator("or"), _make_operator("xor")
    __lshift__, __rshift__, signed_shift = (
        _make_operator("shl"),
        _make_operator("lshr"),
        _make_operator("ashr"),
    )
    __lt__, __le__ = _make_operator("icmp slt", "fcmp olt"), _make_operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _make_operator("icmp sgt", "fcmp ogt"), _make_operator("icmp sge", "fcmp oge")
    __eq__ = _make_operator("icmp eq", "fcmp oeq")  # type: ignore[assignment]
    __ne__ = _make_operator("icmp ne", "fcmp une")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("a value is only known at run time: use Function.if_then or select")

    def __neg__(self) -> "Value":
        return self.code.emit_value(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return self.call_intrinsic("fabs")

    def call_intrinsic(self, name: str, *others: ValueLike) -> "Value":
        """Call an `llvm.*` function whose arguments and result all have one type."""
        arguments = self.code.to_values(self, *others)
        value_type = arguments[0].type
        return self.code.emit_call(f"llvm.{name}.{value_type.suffix}", value_type, *arguments)

    def min(self, other: ValueLike) -> "Value":
        """The minimum. As in x86's instruction, a NaN in `self` or `other` gives `self`."""
        return (self > other).select(other, self)

    def max(self, other: ValueLike) -> "Value":
        """The maximum. A NaN in `self` or `other` gives `self`."""
        return (self < other).select(other, self)

    def select(self, if_true: ValueLike, if_false: ValueLike) -> "Value":
        """`if_true` in the lanes where this condition holds, and `if_false` in the others."""
        a, b = self.code.to_values(if_true, if_false, lanes=self.type.lanes)
        return self.code.emit_value(a.type, f"select {self}, {a}, {b}", a.pointee)

    def constant_like(self, number: float) -> "Value":
        """`number` as a constant of this value's type."""
        return self.code.make_constant(self.type, number)

    def convert_to(self, scalar: Type, signed: bool = True) -> "Value":
        """Convert each lane's value."""
        source, target = self.type, scalar(self.type.lanes)
        if source == target:
            return self
        if "ptr" in (source.scalar, target.scalar):
            name = "ptrtoint" if source.scalar == "ptr" else "inttoptr"
        elif source.is_float != target.is_float:
            integer = "si" if signed else "ui"
            name = f"fpto{integer}" if source.is_float else f"{integer}tofp"
        elif target.bits < source.bits:
            name = "fptrunc" if source.is_float else "trunc"
        else:
            name = "fpext" if source.is_float else "sext" if signed else "zext"
        return self.code.emit_value(target, f"{name} {self} to {target}")

    def bitcast_to(self, target: Type) -> "Value":
        """Reinterpret the bits."""
        return self.code.emit_value(target, f"bitcast {self} to {target}")

    def to_bits(self) -> "Value":
        """The bits, as integers of the same width."""
        return self.bitcast_to(Type(f"i{self.type.bits}", self.type.lanes))

    def splat(self, lanes: int) -> "Value":
        """A vector with this scalar in each of `lanes`. A vector is returned unchanged."""
        if self.type.lanes or not lanes:
            return self
        return Value(self.code, self.type(1), "poison").with_lane(0, self).shuffle([0] * lanes)

    def shuffle(self, indices: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes at `indices` of the concatenation of this vector and `other`."""
        mask = self.code.make_vector(I32, indices)
        second = self if other is None else other
        return self.code.emit_value(
            self.type(len(indices)), f"shufflevector {self}, {second}, {mask}"
        )

    def get_lane(self, index: int) -> "Value":
        """The scalar in lane `index`."""
        return self.code.emit_value(self.type(0), f"extractelement {self}, i32 {index}")

    def with_lane(self, index: int, value: "Value") -> "Value":
        """This vector with `value` in lane `index`."""
        return self.code.emit_value(self.type, f"insertelement {self}, {value}, i32 {index}")

    def reduce_any(self) -> "Value":
        """Whether any lane of this mask is set."""
        return self.code.emit_call(f"llvm.vector.reduce.or.{self.type.suffix}", I1, self)

    # Pointers

    def as_pointer(self, pointee: Type) -> "Value":
        """This pointer, or this integer address, as a pointer to `pointee`."""
        return Value(self.code, PTR, self.convert_to(PTR).name, pointee)

    def offset_by(self, index: ValueLike) -> "Value":
        """The address of an element, or a vector of addresses."""
        (offset,) = self.code.to_values(index)
        text = f"getelementptr {self.pointee}, {self}, {offset}"
        return self.code.emit_value(PTR(offset.type.lanes), text, self.pointee)

    def __getitem__(self, index: ValueLike) -> "Value":
        return self.offset_by(index).load()

    def __setitem__(self, index: ValueLike, value: ValueLike) -> None:
        self.offset_by(index).store(value)

    def load(self, lanes: int = 0, mask: "Value | None" = None) -> "Value":
        """Load through a pointer or a vector of pointers. Lanes outside `mask` are zero."""
        value_type = self.pointee(lanes) if lanes else self.pointee
        if mask is None and not self.type.lanes:
            return self.code.emit_value(
                value_type, f"load {value_type}, {self}, align {self._alignment}"
            )
        name = f"llvm.masked.{'gather' if self.type.lanes else 'load'}.{value_type.suffix}"
        zero = self.code.make_constant(value_type, 0)
        return self.code.emit_call(
            f"{name}.{self.type.suffix}", value_type, *self._get_mask_arguments(lanes, mask), zero
        )

    def store(self, value: ValueLike, mask: "Value | None" = None) -> None:
        """Store `value` through a pointer or a vector of pointers, in the lanes of `mask`."""
        stored = value if isinstance(value, Value) else self.code.make_constant(self.pointee, value)
        if mask is None and not self.type.lanes:
            self.code.emit_statement(f"store {stored}, {self}, align {self._alignment}")
            return
        name = f"llvm.masked.{'scatter' if self.type.lanes else 'store'}.{stored.type.suffix}"
        self.code.emit_call(
            f"{name}.{self.type.suffix}",
            VOID,
            stored,
            *self._get_mask_arguments(stored.type.lanes, mask),
        )

    def store_nontemporal(self, value: "Value", alignment: int) -> None:
        """Store `value`, bypassing the caches. `alignment` is in bytes."""
        barrier = 'call void asm sideeffect "", ""()'  # prevents merging with an ordinary store
        store = f"store {value}, {self}, align {alignment}, !nontemporal !{{i32 1}}"
        self.code.emit_statement(f"{barrier}\n{store}\n{barrier}")

    def prefetch(self) -> None:
        """Prefetch this address for reading."""
        self.code.emit_call(
            "llvm.prefetch.p0", VOID, self, *(self.code.make_constant(I32, n) for n in (0, 2, 1))
        )

    def atomic_load(self) -> "Value":
        """A sequentially consistent load of an i64."""
        return self.code.emit_value(I64, f"load atomic i64, {self} seq_cst, align 8")

    def atomic_update(self, operation: str, value: ValueLike) -> "Value":
        """Apply "add", "and" or "xchg" to an i64, and return its previous value."""
        return self.code.emit_value(
            I64, f"atomicrmw {operation} {self}, {self.code.to_values(value)[0]} seq_cst"
        )

    def compare_exchange(self, old: ValueLike, new: ValueLike) -> "Value":
        """Atomically replace an i64 by `new` if it equals `old`, and return whether it did."""
        expected, desired = self.code.to_values(old, new)
        pair = self.code.emit_value(I64, f"cmpxchg {self}, {expected}, {desired} seq_cst seq_cst")
        return self.code.emit_value(I1, f"extractvalue {{i64, i1}} {pair.name}, 1")

    @property
    def _alignment(self) -> int:
        return min(8, max(1, self.pointee.bits // 8))

    def _get_mask_arguments(
        self, lanes: int, mask: "Value | None"
    ) -> tuple["Value", "Value", "Value"]:
        all_lanes = self.code.make_constant(I1(lanes), 1)
        return (
            self,
            self.code.make_constant(I32, self._alignment),
            all_lanes if mask is None else mask,
        )


class Variable:
    """A mutable value in a stack slot, which LLVM promotes to a register."""

    def __init__(self, initial: Value) -> None:
        self._slot, self._pointee = initial.code.allocate_stack(initial.type, 1), initial.pointee
        self.value = initial

    @property
    def value(self) -> Value:
        value = self._slot.load()
        value.pointee = self._pointee
        return value

    @value.setter
    def value(self, value: ValueLike) -> None:
        self._slot.store(value)


class Module:
    """Functions that are compiled together."""

    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}
        self.globals: dict[str, str] = {}

    def define_function(self, name: str, result: Type, *parameters: Type) -> "Function":
        """Add an empty function with the types `result` and `parameters`."""
        code = self.functions[name] = Function(self, name, result, parameters)
        return code

    def release_functions(self) -> None:
        """Break the reference cycles of its functions, so that their text is freed at once."""
        for function in self.functions.values():
            function.parameters = []
        self.functions = {}

    @property
    def external_functions(self) -> list[str]:
        """The functions that it calls and does not define, other than LLVM's intrinsics."""
        undefined = self.declarations.keys() - self.functions.keys()
        return sorted(name for name in undefined if not name.startswith("llvm."))

    def __str__(self) -> str:
        external = [text for name, text in self.declarations.items() if name not in self.functions]
        return "\n".join([*self.globals.values(), *external, *map(str, self.functions.values())])


class Function:
    """The body of one function."""

    def __init__(self, module: Module, name: str, result: Type, parameters: Sequence[Type]) -> None:
        self.module, self.name, self.result = module, name, result
        self.parameters = [
            Value(self, value_type, f"%p{i}") for i, value_type in enumerate(parameters)
        ]
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def __str__(self) -> str:
        prototype = f"define {self.result} @{self.name}({', '.join(map(str, self.parameters))})"
        attributes = 'noinline nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        end = "ret void" if self.result == VOID else "unreachable"
        return "\n".join([f"{prototype} {attributes} {{", *self._stack, *self._lines, end, "}"])

    def _make_name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def emit_statement(self, text: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append(text)

    def emit_value(self, value_type: Type, text: str, pointee: Type = I8) -> Value:
        """Append the instruction `text`, and return its result."""
        name = f"%{self._make_name()}"
        self._lines.append(f"{name} = {text}")
        return Value(self, value_type, name, pointee)

    def make_constant(self, value_type: Type, number: float) -> Value:
        """`number` as a constant of `value_type`, in every lane. An integer wraps around."""
        if value_type.is_float:
            with np.errstate(over="ignore"):
                rounded = float(np.float32(number)) if value_type.bits == 32 else number
            text = "0x" + struct.pack(">d", rounded).hex()
        elif value_type.scalar == "ptr":
            text = f"inttoptr (i64 {number} to ptr)"
        else:
            half = 1 << (value_type.bits - 1)
            text = str((int(number) + half) % (2 * half) - half)
        return Value(
            self, value_type, f"splat ({value_type.scalar} {text})" if value_type.lanes else text
        )

    def make_vector(self, scalar: Type, integers: Sequence[int]) -> Value:
        """A constant vector of `integers`."""
        items = ", ".join(f"{scalar} {integer}" for integer in integers)
        return Value(self, scalar(len(integers)), f"<{items}>")

    def to_values(self, *operands: ValueLike, lanes: int = 0) -> list[Value]:
        """`operands` in one type: numbers take the values' (or i64), and scalars are splatted."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        value_type = values[0].type if values else I64
        value_type = value_type(max([lanes, *(value.type.lanes for value in values)]))
        return [
            operand.splat(value_type.lanes)
            if isinstance(operand, Value)
            else self.make_constant(value_type, operand)
            for operand in operands
        ]

    def allocate_stack(self, value_type: Type, count: int) -> Value:
        """An uninitialized array of `count` values of `kind` on the stack."""
        name = f"%{self._make_name()}"
        self._stack.append(f"{name} = alloca {value_type}, i64 {count}, align 64")
        return Value(self, PTR, name, value_type)

    def define_table(self, name: str, words: Sequence[int]) -> Value:
        """A pointer to a constant array of i64."""
        items = ", ".join(str(self.make_constant(I64, word)) for word in words)
        self.module.globals[name] = f"@{name} = private constant [{len(words)} x i64] [{items}]"
        return Value(self, PTR, f"@{name}", I64)

    def define_global(self, name: str) -> Value:
        """A pointer to the module's i64 variable `name`, which starts as 0."""
        self.module.globals[name] = f"@{name} = private global i64 0"
        return Value(self, PTR, f"@{name}", I64)

    def get_address(self, function: "Function") -> Value:
        """A pointer to `function`."""
        return Value(self, PTR, f"@{function.name}")

    def emit_call(self, function: "str | Value", result: Type, *operands: ValueLike) -> Value:
        """Call a function by name or by pointer. A number is passed as an i64."""
        arguments = [self.to_values(operand)[0] for operand in operands]
        if isinstance(function, str):
            argument_types = ", ".join(str(argument.type) for argument in arguments)
            self.module.declarations[function] = f"declare {result} @{function}({argument_types})"
        callee = f"@{function}" if isinstance(function, str) else function.name
        text = f"call {result} {callee}({', '.join(map(str, arguments))})"
        if result != VOID:
            return self.emit_value(result, text)
        self.emit_statement(text)
        return Value(self, VOID, "")

    @contextmanager
    def switch_stack(self, top: Value) -> Iterator[None]:
        """A block whose calls use the stack that ends at the address `top`."""
        original = self.emit_call("llvm.stacksave.p0", PTR)
        self.emit_call("llvm.stackrestore.p0", VOID, top)
        # An alloca of variable size makes LLVM address this frame without the stack pointer.
        padding = self.emit_value(PTR, f"alloca i8, {top.convert_to(I64) & 15}")
        self.emit_statement(f"store volatile ptr {padding.name}, {self.allocate_stack(PTR, 1)}")
        yield
        self.emit_call("llvm.stackrestore.p0", VOID, original)

    def _emit_jump(self, target: str, then: str = "") -> None:
        self._lines += [f"br label %{target}", f"{then or self._make_name()}:"]

    def emit_return(self, value: "ValueLike | None" = None) -> None:
        """Return from the function."""
        if value is not None and not isinstance(value, Value):
            value = self.make_constant(self.result, value)
        self._lines += [f"ret {'void' if value is None else value}", f"{self._make_name()}:"]

    @contextmanager
    def if_then(self, condition: "Value | bool") -> Iterator[None]:
        """A block that runs if `condition` holds."""
        then_label, end_label = self._make_name(), self._make_name()
        predicate = condition if isinstance(condition, Value) else self.make_constant(I1, condition)
        self._lines += [
            f"br {predicate}, label %{then_label}, label %{end_label}",
            f"{then_label}:",
        ]
        yield
        self._emit_jump(end_label, end_label)

    @contextmanager
    def loop_forever(self) -> Iterator[Callable[[Value], None]]:
        """A loop. Yields `break_if`, which exits it if its argument holds."""
        start_label, end_label = self._make_name(), self._make_name()

        def break_if(condition: Value) -> None:
            with self.if_then(condition):
                self._emit_jump(end_label)

        self._emit_jump(start_label, start_label)
        yield break_if
        self._emit_jump(start_label, end_label)

    @contextmanager
    def for_range(self, start: ValueLike, stop: ValueLike, step: ValueLike = 1) -> Iterator[Value]:
        """A loop over i64s, as Python's `range` with a positive step."""
        counter = Variable(self.to_values(start)[0])
        with self.if_then(counter.value < stop), self.loop_forever() as break_if:
            index = counter.value
            yield index
            counter.value = index + step
            break_if(counter.value >= stop)
