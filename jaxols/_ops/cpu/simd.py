"""A vector of `LANES` float64 numbers for Numba.

Its operators round each result, and are never fused or reordered. Error-free sums rely on that.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from .compiler import LANES, define_intrinsic, inline
from .structs import NUMBA_TYPES, Pointer

type Vector = Any

INT32 = ir.IntType(32)
VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class VectorType(types.Type):
    pass


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, VECTOR)


_vector = NUMBA_TYPES[Vector] = VectorType(f"jaxols.float64x{LANES}")

for _key, _instruction in [
    (operator.add, ir.IRBuilder.fadd),
    (operator.sub, ir.IRBuilder.fsub),
    (operator.mul, ir.IRBuilder.fmul),
    (operator.truediv, ir.IRBuilder.fdiv),
]:
    define_intrinsic(_instruction, _key, _vector(_vector, _vector))
define_intrinsic(ir.IRBuilder.fneg, operator.neg, _vector(_vector))


def call_llvm(builder: Any, name: str, *arguments: Any) -> Any:
    """Call the LLVM intrinsic `name`, whose result has the type of its last argument."""
    declaration = ir.FunctionType(arguments[-1].type, [a.type for a in arguments])
    function = cgutils.get_or_insert_function(builder.module, declaration, f"llvm.{name}")
    return builder.call(function, arguments)


def splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, LANES)(None))


@define_intrinsic
def broadcast(builder: Any, value: float) -> Vector:
    return splat(builder, value)


@define_intrinsic
def load(builder: Any, pointer: Pointer, index: int) -> Vector:
    address = builder.bitcast(builder.gep(pointer, [index]), VECTOR.as_pointer())
    return builder.load(address, align=8)


@define_intrinsic
def store(builder: Any, pointer: Pointer, index: int, value: Vector) -> None:
    address = builder.bitcast(builder.gep(pointer, [index]), VECTOR.as_pointer())
    builder.store(value, address, align=8)


@define_intrinsic
def fma(builder: Any, a: Vector, b: Vector, c: Vector) -> Vector:
    """`a * b + c`, with one rounding."""
    return call_llvm(builder, f"fma.v{LANES}f64", a, b, c)


@define_intrinsic
def absolute(builder: Any, value: Vector) -> Vector:
    return call_llvm(builder, f"fabs.v{LANES}f64", value)


@define_intrinsic
def square_root(builder: Any, value: Vector) -> Vector:
    return call_llvm(builder, f"sqrt.v{LANES}f64", value)


@define_intrinsic
def maximum(builder: Any, a: Vector, b: Vector) -> Vector:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@define_intrinsic
def minimum(builder: Any, a: Vector, b: Vector) -> Vector:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@define_intrinsic
def select(builder: Any, flags: Vector, chosen: Vector, other: Vector) -> Vector:
    """`chosen` in each lane where `flags` is not zero, and `other` in the rest."""
    return builder.select(builder.fcmp_unordered("!=", flags, VECTOR(None)), chosen, other)


@define_intrinsic
def mask(builder: Any, flags: Vector, value: Vector) -> Vector:
    """`value`, with zero in each lane where `flags` is zero, even if `value` is NaN there."""
    return select(builder, flags, value, VECTOR(None))


@define_intrinsic
def sum_each_vector(builder: Any, pointer: Pointer) -> Vector:
    """In lane `i`, the sum of the lanes of the `i`th vector at `pointer`."""
    even, odd = (ir.VectorType(INT32, LANES)([*range(i, 2 * LANES, 2)]) for i in (0, 1))
    vectors = [load(builder, pointer, INT32(i * LANES)) for i in range(LANES)]
    while len(vectors) > 1:
        vectors = [
            builder.fadd(builder.shuffle_vector(a, b, even), builder.shuffle_vector(a, b, odd))
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


@define_intrinsic
def sum_lanes(builder: Any, value: Vector) -> float:
    """The sum of the lanes, added in pairs."""
    width = LANES
    while width := width // 2:
        upper = ir.VectorType(INT32, LANES)([width + lane % width for lane in range(LANES)])
        value = builder.fadd(value, builder.shuffle_vector(value, value, upper))
    return builder.extract_element(value, INT32(0))


@define_intrinsic
def is_greater(builder: Any, a: Vector, b: Vector) -> Vector:
    """One in each lane where `a > b`, and zero in the others."""
    return builder.uitofp(builder.fcmp_ordered(">", a, b), VECTOR)


def pad_to_lanes(length: int) -> int:
    return length + -length % LANES


# The functions below read and write whole vectors, so rows are padded to a multiple of `LANES`.


@inline
def two_sum(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """`a + b` rounded, and its rounding error."""
    high = a + b
    part = high - a
    return high, (a - (high - part)) + (b - part)


@inline
def fill(row: Pointer, length: int, value: float) -> None:
    for i in range(0, length, LANES):
        store(row, i, broadcast(value))


@inline
def copy_scaled(output: Pointer, factor: float, row: Pointer, length: int) -> None:
    for i in range(0, length, LANES):
        store(output, i, broadcast(factor) * load(row, i))


@inline
def add_scaled(output: Pointer, factor: float, row: Pointer, length: int) -> None:
    for i in range(0, length, LANES):
        store(output, i, fma(broadcast(factor), load(row, i), load(output, i)))


@inline
def dot(a: Pointer, b: Pointer, length: int) -> float:
    total = broadcast(0.0)
    for i in range(0, length, LANES):
        total = fma(load(a, i), load(b, i), total)
    return sum_lanes(total)


@inline
def sum_weighted_squares(weights: Pointer, row: Pointer, length: int) -> float:
    total = broadcast(0.0)
    for i in range(0, length, LANES):
        total = fma(load(weights, i) * load(row, i), load(row, i), total)
    return sum_lanes(total)
