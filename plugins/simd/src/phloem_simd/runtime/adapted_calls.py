"""The dispatch cache's entry point for calls that may have Tensors or PyTorch tensors."""

from phloem import Tensor
from phloem_simd.codegen.ir import I1, I64, PTR, VOID, Module, Value, Variable
from phloem_simd.runtime import array_adapters as adapters
from phloem_simd.runtime import cpython_abi as py
from phloem_simd.runtime import dispatch_cache
from phloem_simd.runtime.task_abi import MAX_ARGUMENTS


def build_module() -> Module:
    """The IR of the builtin `run_adapted`, which extends `run_cached` and links against it."""
    module = Module()
    adapters.define_functions(module)
    _define_unwrap_and_run(module)
    code = module.define_function("run_adapted", PTR, PTR, PTR, I64)
    arguments, count = code.parameters[1].as_pointer(PTR), code.parameters[2]
    is_plain = Variable(code.make_constant(I1, 1))
    with code.for_range(0, count) as index:
        is_plain.value &= py.has_type(arguments[index], *adapters.PLAIN_TYPES)
    with code.if_then(is_plain.value):
        code.emit_return(code.emit_call("run_cached", PTR, *code.parameters))

    references = code.allocate_stack(PTR, adapters.MAX_ADAPTED)
    for slot in range(adapters.MAX_ADAPTED):
        references[slot] = 0
    result = code.emit_call("unwrap_and_run", PTR, *code.parameters, references)
    with code.for_range(0, adapters.MAX_ADAPTED) as index, code.if_then(references[index] != 0):
        py.decrement_refcount(references[index])
    code.emit_return(result)
    return module


def _define_unwrap_and_run(module: Module) -> None:
    """`unwrap_and_run(state, arguments, count, references)` leaves `references` to release."""
    code = module.define_function("unwrap_and_run", PTR, PTR, PTR, I64, PTR)
    state, arguments, count, references = code.parameters
    arguments = arguments.as_pointer(PTR)
    _miss_if((count > MAX_ARGUMENTS) | (count == 0))
    unwrapper = _Unwrapper(references.as_pointer(PTR))
    values = code.allocate_stack(PTR, MAX_ARGUMENTS)
    operand_count = dispatch_cache.read_count(state, "operand_count")
    with code.for_range(0, count) as index:
        values[index], is_out = arguments[index], index == count - 1
        with code.if_then((index < operand_count) | is_out):
            # An in-place call checks a PyTorch tensor once. A Tensor has further checks as `out`.
            is_repeated = (index > 0) & (arguments[index] == arguments[0])
            is_repeated &= ~(is_out & py.has_type(arguments[0], Tensor))
            with code.if_then(is_repeated):
                values[index] = values[0]
            with code.if_then(~is_repeated):
                values[index] = unwrapper.unwrap_argument(arguments[index], is_out)
    out, out_array = arguments[count - 1], values[count - 1]
    tensor_adapter, dlpack_adapter = unwrapper.tensor_adapter.value, unwrapper.dlpack_adapter.value

    exports_result = py.is_none(out) & (tensor_adapter == 0) & (dlpack_adapter != 0)
    with code.if_then((out != out_array) | exports_result):
        _run_into_header(state, values, count, out, dlpack_adapter)
    result = code.emit_call("run_cached", PTR, state, values, count)
    is_new = (result != 0) & ~py.is_none(result) & py.is_none(out)
    with code.if_then(is_new & (tensor_adapter != 0)):
        wrapped = py.call_object(adapters.get_field(tensor_adapter, "wrap"), result)
        py.decrement_refcount(result)
        code.emit_return(wrapped)
    code.emit_return(result)


def _run_into_header(state: Value, values: Value, count: Value, out: Value, adapter: Value) -> None:
    """Run and return from a call whose `out` was unwrapped, or whose result is for `adapter`."""
    code = state.code
    lookup = dispatch_cache.Lookup(state, values, count)
    entry = lookup.entry
    _miss_if(entry == 0)
    input_count = dispatch_cache.read_count(state, "input_count")
    result = Variable(code.make_constant(PTR, 0))
    with code.if_then(~py.is_none(out)):
        with code.if_then(lookup.execute_launch(values, input_count, values[count - 1])):
            result.value = out
            with code.if_then(~py.has_type(out, Tensor)):
                result.value = adapters.record_write(adapter, out).select(out, 0)
        py.decrement_refcount(entry)
        code.emit_return(py.increment_refcount(result.value))

    header, managed = code.allocate_stack(I64, adapters.HEADER_WORDS), Variable(result.value)
    with code.if_then(py.is_none(dispatch_cache.get_field(entry, "allocate"))):
        layout = dispatch_cache.get_field(entry, "dtype"), lookup.geometry
        managed.value = code.emit_call("allocate_dlpack", PTR, header, adapter, *layout)
    with code.if_then(managed.value == 0):
        py.decrement_refcount(entry)
        py.return_none(code)
    has_run = lookup.execute_launch(values, input_count, header)
    py.decrement_refcount(entry)
    with code.if_then(has_run):
        code.emit_return(adapters.export_result(adapter, managed.value))
    code.emit_call("PyMem_RawFree", VOID, managed.value)
    code.emit_return(0)


def _miss_if(condition: Value) -> None:
    with condition.code.if_then(condition):
        py.return_none(condition.code)


class _Unwrapper:
    """Replaces arguments by arrays, and records which adapters it has used."""

    def __init__(self, references: Value) -> None:
        code = references.code
        null = code.make_constant(PTR, 0)
        self.tensor_adapter, self.dlpack_adapter = Variable(null), Variable(null)
        self._headers = code.allocate_stack(I64, adapters.MAX_ADAPTED * adapters.HEADER_WORDS)
        self._references, self._count = references, Variable(code.make_constant(I64, 0))

    def unwrap_argument(self, value: Value, is_out: Value) -> Value:
        """The array for `value`, or `value` itself. A miss or an error returns from the caller."""
        code, array, adapter = value.code, Variable(value), adapters.find_adapter(value)
        with code.if_then(adapter != 0):
            slot = self._count.value
            _miss_if(slot == adapters.MAX_ADAPTED)
            self._count.value = slot + 1
            header = self._headers.offset_by(slot * adapters.HEADER_WORDS)
            is_tensor = py.has_type(value, Tensor)
            with code.if_then(is_tensor):
                self.tensor_adapter.value = adapter
                flag = is_out.select(*(code.make_constant(PTR, id(b)) for b in (True, False)))
                array.value = py.call_object(adapters.get_field(adapter, "unwrap"), value, flag)
                with code.if_then(array.value == 0):
                    code.emit_return(0)
                self._references[slot] = array.value
                with code.if_then(py.has_type(array.value, tuple)):
                    array.value = code.emit_call("view_layout", PTR, header, array.value)
            with code.if_then(~is_tensor):
                with code.if_then(self.dlpack_adapter.value != adapter):
                    _miss_if(self.dlpack_adapter.value != 0)
                    _miss_if(~adapters.check_guards(adapter, "state_guards"))
                    self.dlpack_adapter.value = adapter
                array.value = code.emit_call("view_dlpack", PTR, header, adapter, value)
            _miss_if((array.value == 0) | py.is_none(array.value))
        return array.value
