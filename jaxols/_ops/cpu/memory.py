"""Raw addresses for Numba: casts, pointer arithmetic, atomics and indirect calls."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compiler import define_intrinsic
from .structs import NUMBA_TYPES, Float32Pointer, IntegerPointer, Pointer

INT64 = ir.IntType(64)
_STACK_WORDS = 8

calloc: Any = types.ExternalFunction("calloc", types.int64(types.int64, types.int64))
free: Any = types.ExternalFunction("free", types.void(types.int64))


def define_cast(annotation: Any) -> Any:
    """Return the intrinsic that casts an integer address to a struct or a pointer."""

    @intrinsic
    def cast_address(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return NUMBA_TYPES[annotation](types.int64), generate

    return cast_address


as_pointer, as_integer_pointer = define_cast(Pointer), define_cast(IntegerPointer)
as_float32_pointer = define_cast(Float32Pointer)


@intrinsic
def _get_address(typing_context: Any, value: Any) -> Any:
    """The address of a pointer, a struct or a routine. A routine's is resolved at load time."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not isinstance(value, types.ExternalFunction):
            return builder.ptrtoint(args[0], INT64)
        routine: Any = value
        parameters = [*map(context.get_value_type, routine.sig.args)]
        declaration = ir.FunctionType(context.get_value_type(routine.sig.return_type), parameters)
        function = cgutils.get_or_insert_function(builder.module, declaration, value.symbol)
        return builder.ptrtoint(function, INT64)

    return types.int64(value), generate


@intrinsic(prefer_literal=True)
def _get_symbol_address(typing_context: Any, symbol: Any) -> Any:
    """The address of the routine whose symbol is this constant string."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        declaration, name = ir.FunctionType(ir.VoidType(), []), symbol.literal_value
        return builder.ptrtoint(
            cgutils.get_or_insert_function(builder.module, declaration, name), INT64
        )

    return types.int64(symbol), generate


get_address: Any = _get_address
get_symbol_address: Any = _get_symbol_address


def _offset_pointer(builder: Any, pointer: Pointer, count: int) -> Pointer:
    return builder.gep(pointer, [count])


define_intrinsic(_offset_pointer, operator.add)


@define_intrinsic
def allocate_on_stack(builder: Any) -> int:
    """The address of 64 zero bytes, which are valid until the calling routine returns."""
    words = cgutils.alloca_once(builder, ir.ArrayType(INT64, _STACK_WORDS), zfill=True)
    return builder.ptrtoint(words, INT64)


@define_intrinsic
def fetch_add(builder: Any, address: int, value: int) -> int:
    """Atomically add `value` to the int64 at `address`, and return its previous value."""
    return builder.atomic_rmw(
        "add", builder.inttoptr(address, INT64.as_pointer()), value, "acq_rel"
    )


def _call_address(builder: Any, address: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(INT64, [INT64] * len(arguments))
    return builder.call(builder.inttoptr(address, function_type.as_pointer()), arguments)


@define_intrinsic
def call_unary(builder: Any, function_address: int, argument: int) -> int:
    return _call_address(builder, function_address, argument)


@define_intrinsic
def call_ternary(builder: Any, function_address: int, first: int, second: int, third: int) -> int:
    return _call_address(builder, function_address, first, second, third)
