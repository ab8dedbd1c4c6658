"""Loads of vectors from the user's arrays, which never touch memory outside an array."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from llvmlite import ir
from numba.core import cgutils

from .compiler import LANES, define_intrinsic
from .memory import INT64
from .simd import INT32, VECTOR, Vector, call_llvm, splat, store
from .structs import Pointer

# By dtype, the LLVM type of an entry and its name. A kernel gets a dtype as its index here.
_ELEMENTS = {
    jnp.float32: (ir.FloatType(), "f32"),
    jnp.float64: (ir.DoubleType(), "f64"),
    jnp.bfloat16: (ir.IntType(16), "i16"),
    jnp.float16: (ir.HalfType(), "f16"),
}
DTYPES = tuple(_ELEMENTS)
FLOAT64 = DTYPES.index(jnp.float64)


def _for_each_dtype(builder: Any, dtype: Any, emit: Callable[[Any, str], None]) -> None:
    """Branch on `dtype` to the instructions of `emit(element_type, name)`."""
    *others, last = _ELEMENTS.values()
    with contextlib.ExitStack() as stack:
        for index, element in enumerate(others):
            is_match = builder.icmp_signed("==", dtype, INT64(index))
            match, otherwise = stack.enter_context(builder.if_else(is_match))
            with match:
                emit(*element)
            stack.enter_context(otherwise)
        emit(*last)


def _get_pointer(builder: Any, element: Any, address: Any, index: Any) -> Any:
    pointer = builder.gep(builder.inttoptr(address, element.as_pointer()), [index])
    return builder.bitcast(pointer, ir.VectorType(element, LANES).as_pointer())


def _widen(builder: Any, value: Any) -> Any:
    if isinstance(value.type.element, ir.IntType):  # bfloat16 is the upper half of a float32.
        words = builder.zext(value, ir.VectorType(INT32, LANES))
        words = builder.shl(words, splat(builder, INT32(16)))
        value = builder.bitcast(words, ir.VectorType(ir.FloatType(), LANES))
    return value if value.type == VECTOR else builder.fpext(value, VECTOR)


@define_intrinsic
def load_clipped(builder: Any, address: int, dtype: int, index: int, size: int) -> Vector:
    """`array[index : index + LANES]`, for the array of `size` entries at `address`.

    Lanes outside the array are zero, and their memory is not read.
    """
    result = cgutils.alloca_once(builder, VECTOR)
    indices = builder.add(splat(builder, index), ir.VectorType(INT64, LANES)([*range(LANES)]))
    is_inside = builder.icmp_unsigned("<", indices, splat(builder, size))

    def emit(element: Any, name: str) -> None:
        pointer = _get_pointer(builder, element, address, index)
        zeros = ir.VectorType(element, LANES)(None)
        value = call_llvm(
            builder, f"masked.load.v{LANES}{name}.p0", pointer, INT32(1), is_inside, zeros
        )
        builder.store(_widen(builder, value), result)

    _for_each_dtype(builder, dtype, emit)
    return builder.load(result)


@define_intrinsic
def widen_vectors(
    builder: Any,
    output: Pointer,
    output_step: int,
    address: int,
    dtype: int,
    index: int,
    step: int,
    count: int,
    scale: Vector,
    shift: Vector,
) -> None:
    """Write `scale * vector - shift` for `count` vectors from `index` on, which are `step` apart.

    They must lie inside the array. A lane whose `scale` is zero reads as zero, even if it is NaN.
    """
    is_used = builder.fcmp_unordered("!=", scale, VECTOR(None))

    def emit(element: Any, _: str) -> None:
        with cgutils.for_range(builder, count) as loop:
            source = builder.add(index, builder.mul(loop.index, step))
            value = _widen(
                builder, builder.load(_get_pointer(builder, element, address, source), align=1)
            )
            value = builder.select(is_used, value, VECTOR(None))
            value = call_llvm(builder, f"fmuladd.v{LANES}f64", value, scale, builder.fneg(shift))
            store(builder, output, builder.mul(loop.index, output_step), value)

    _for_each_dtype(builder, dtype, emit)
