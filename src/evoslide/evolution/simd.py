"""Numba intrinsics for vectors of 16 float32 lanes.

LLVM maps the vectors to the CPU's registers. Its loop vectoriser would keep a kernel's running distances in
memory instead. Arrays must be contiguous float32, and offsets are flat indices that are not bounds-checked.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANE_COUNT = 16

_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INT_VECTOR = ir.VectorType(ir.IntType(32), LANE_COUNT)


class _VectorType(types.Type):
    """The Numba type of a vector."""

    def __init__(self) -> None:
        super().__init__(name="Float32Vector")


_VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """Represents `_VectorType` as an LLVM vector."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOAT_VECTOR)


def round_up(count: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `count`. For use outside kernels."""
    return -(-count // multiple) * multiple


def _emit_element_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit the address of an element, for an intrinsic whose first arguments are an array and an offset."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


def _emit_broadcast(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.Constant(_FLOAT_VECTOR, ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, ir.Constant(_INT_VECTOR, [0] * LANE_COUNT))


def _emit_llvm_call(builder: Any, name: str, operands: list[Any]) -> Any:
    function_type = ir.FunctionType(_FLOAT_VECTOR, [_FLOAT_VECTOR] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{LANE_COUNT}f32")
    return builder.call(function, operands)


@intrinsic
def broadcast(typing_context: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_broadcast(builder, arguments[0])

    return _VECTOR(types.float32), emit


@intrinsic
def load_broadcast(typing_context: Any, array: Any, offset: Any) -> Any:
    """Return a vector with the element of `array` at `offset` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_broadcast(builder, builder.load(_emit_element_pointer(context, builder, signature, arguments)))

    return _VECTOR(array, types.intp), emit


@intrinsic
def load(typing_context: Any, array: Any, offset: Any) -> Any:
    """Return the `LANE_COUNT` elements of `array` that start at `offset`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _emit_element_pointer(context, builder, signature, arguments)
        return builder.load(builder.bitcast(pointer, _FLOAT_VECTOR.as_pointer()), align=4)

    return _VECTOR(array, types.intp), emit


@intrinsic
def store(typing_context: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` to `array`, starting at `offset`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _emit_element_pointer(context, builder, signature, arguments)
        builder.store(arguments[2], builder.bitcast(pointer, _FLOAT_VECTOR.as_pointer()), align=4)

    return types.void(array, types.intp, _VECTOR), emit


@intrinsic
def add_squared_difference(typing_context: Any, total: Any, left: Any, right: Any) -> Any:
    """Return `total + (left - right) ** 2`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        difference = builder.fsub(arguments[1], arguments[2])
        return _emit_llvm_call(builder, "fmuladd", [difference, difference, arguments[0]])

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), emit


@intrinsic
def add_product(typing_context: Any, total: Any, left: Any, right: Any) -> Any:
    """Return `total + left * right`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_llvm_call(builder, "fmuladd", [arguments[1], arguments[2], arguments[0]])

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), emit


@intrinsic
def subtract_product(typing_context: Any, total: Any, left: Any, right: Any) -> Any:
    """Return `total - left * right`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_llvm_call(builder, "fmuladd", [builder.fneg(arguments[1]), arguments[2], arguments[0]])

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), emit


@intrinsic
def subtract(typing_context: Any, left: Any, right: Any) -> Any:
    """Return `left - right`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fsub(*arguments)

    return _VECTOR(_VECTOR, _VECTOR), emit


@intrinsic
def is_any_at_most(typing_context: Any, vector: Any, limit: Any) -> Any:
    """Return whether any lane of `vector` is at most `limit`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = builder.fcmp_ordered("<=", arguments[0], _emit_broadcast(builder, arguments[1]))
        bits = builder.bitcast(lanes, ir.IntType(LANE_COUNT))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(_VECTOR, types.float32), emit


@intrinsic
def add_square_root(typing_context: Any, total: Any, squared: Any) -> Any:
    """Return `total + sqrt(squared)`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(arguments[0], _emit_llvm_call(builder, "sqrt", [arguments[1]]))

    return _VECTOR(_VECTOR, _VECTOR), emit


@intrinsic
def keep_two_smallest(typing_context: Any, smallest: Any, second_smallest: Any, candidate: Any) -> Any:
    """Return each lane's two smallest of three non-negative values, given `smallest <= second_smallest`.

    Non-negative floats sort like their bit patterns, and integer comparisons leave the floating-point units free.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def emit_select(operator: str, left: Any, right: Any) -> Any:
            return builder.select(builder.icmp_signed(operator, left, right), left, right)

        low, high, value = (builder.bitcast(argument, _INT_VECTOR) for argument in arguments)
        new_low = emit_select("<", low, value)
        new_high = emit_select("<", high, emit_select(">", low, value))
        results = [builder.bitcast(bits, _FLOAT_VECTOR) for bits in (new_low, new_high)]
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(_VECTOR, 2)(_VECTOR, _VECTOR, _VECTOR), emit
