"""Double-double arithmetic, with operators that let one formula take `DoubleDouble`s or arrays.

Sums and products are those of Dekker (1971), "A floating-point technique for extending the
available precision". Matrix products split their operands into slices short enough for BLAS to be
exact: Ozaki, Ogita, Oishi and Rump (2012), "Error-free transformations of matrix multiplication".
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, tree

from .._arrays import compute_unit_scale, divide, is_double, map_complex_parts, to_float64
from .._execution import control

DOUBLE_DOUBLE_ROUNDOFF = 2.0**-101  # The error of a short formula, relative to its largest term.
# The bits of float64's 53 that remain for a sum of complex products of numbers up to 2.
_EXACT_BITS = 50
_HEAD_BITS = 33  # A `SlicedMatrix` product has this many more bits than a float64 product.

Product = Callable[[Array, Array], Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DoubleDouble:
    """The unevaluated sum of two float64 or complex128 arrays."""

    high: Array
    low: Array

    @staticmethod
    def from_array(a: Any) -> DoubleDouble:
        return a if isinstance(a, DoubleDouble) else DoubleDouble(a, jnp.zeros_like(a))

    def __add__(self, other: Any) -> DoubleDouble:
        low = self.low + other.low if isinstance(other, DoubleDouble) else self.low
        total = two_sum(self.high, other.high if isinstance(other, DoubleDouble) else other)
        return two_sum(total.high, total.low + low)

    def __sub__(self, other: Any) -> DoubleDouble:
        return self + -other

    def __neg__(self) -> DoubleDouble:
        return DoubleDouble(-self.high, -self.low)

    def __mul__(self, other: Any) -> DoubleDouble:
        other = DoubleDouble.from_array(other)
        if jnp.iscomplexobj(self.high) and jnp.iscomplexobj(other.high):
            other_times_i = tree.map(lambda a: lax.complex(-a.imag, a.real), other)
            return self.real * other + tree.map(jnp.imag, self) * other_times_i
        # Products of halves are exact, so it does not matter which of them the compiler fuses.
        a, tail_a = split_head_and_tail(self.high, 26)
        b, tail_b = split_head_and_tail(other.high, 26)
        large, middle = a * b, a * tail_b + tail_a * b
        high = large + middle
        low_terms = tail_a * tail_b + (self.high * other.low + self.low * other.high)
        return DoubleDouble(high, ((large - high) + middle) + low_terms)

    def __getitem__(self, index: Any) -> DoubleDouble:
        return DoubleDouble(self.high[index], self.low[index])

    def conj(self) -> DoubleDouble:
        return tree.map(jnp.conj, self)

    @property
    def real(self) -> DoubleDouble:
        return tree.map(jnp.real, self)


def two_sum(a: Array, b: Array) -> DoubleDouble:
    """Return `a + b` exactly, as the rounded sum and its error."""
    high = a + b
    part = high - a
    return DoubleDouble(high, (a - (high - part)) + (b - part))


def to_twice_precision(arrays: Any, dtype: Any) -> Any:
    """Convert `arrays` to twice the precision of `dtype`: float64 or `DoubleDouble`."""
    return tree.map(DoubleDouble.from_array, arrays) if is_double(dtype) else to_float64(arrays)


def add_trees(a: Any, b: Any) -> Any:
    """Add two pytrees of arrays and `DoubleDouble`s."""
    return tree.map(operator.add, a, b, is_leaf=lambda node: isinstance(node, DoubleDouble))


def round_to_float64(arrays: Any) -> Any:
    """Round every `DoubleDouble` in the pytree `arrays` to a single array."""
    return tree.map(
        lambda a: a.high + a.low if isinstance(a, DoubleDouble) else a,
        arrays,
        is_leaf=lambda a: isinstance(a, DoubleDouble),
    )


def scale_exactly(a: Any, power_of_two: Any) -> Any:
    return tree.map(lambda part: part * power_of_two, a)


def compute_reciprocal(a: Any) -> Any:
    """Return `1 / a` for real `a`, and zero where `a` is zero."""
    if not isinstance(a, DoubleDouble):
        return divide(1, a)
    estimate = divide(1, a.high)
    product = a * estimate
    return DoubleDouble(estimate, estimate * ((1 - product.high) - product.low))


def sum_double_double_products(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    """Return the sum of `a * b` over the first axis."""
    zero = tree.map(jnp.zeros_like, a[0] * b[0])
    return control.scan(lambda total, pair: (total + pair[0] * pair[1], None), zero, (a, b))[0]


def factor_double_double(gram: DoubleDouble) -> Array:
    """Return the upper Cholesky factor of the positive definite `gram`, to float64 accuracy."""
    index = jnp.arange(len(gram.high), dtype=jnp.int32)

    def eliminate(matrix: DoubleDouble, j: Array) -> tuple[DoubleDouble, Array]:
        row = tree.map(lambda a: jnp.where(index >= j, a[j], 0), matrix)
        pivot = tree.map(lambda a: jnp.where(row.high[j].real > 0, a[j].real, 0), row)
        matrix -= (row.conj() * compute_reciprocal(pivot))[:, None] * row[None]
        return matrix, divide(row.high, jnp.sqrt(pivot.high))

    return control.scan(eliminate, gram, index)[1]


def _round_to_grid(a: Array, unit: Array | float, bits: int) -> Array:
    """Round `a` to a multiple of `2 ** (1 - bits) / unit`."""
    grid = 2.0 ** (bits - 1)
    return map_complex_parts(lambda v: jnp.round(v * unit * grid) * (1 / grid) * (1 / unit), a)


def split_head_and_tail(v: Array, bits: int) -> tuple[Array, Array]:
    """Return `(head, tail)` with `head + tail == v`, where `head` has `bits` significant bits."""
    head = map_complex_parts(lambda part: lax.reduce_precision(part, 11, bits - 1), v)
    return head, v - head


class SlicedMatrix:
    """A matrix with no entry above 2, whose products keep its precision.

    An array is multiplied directly. A `DoubleDouble` is split once into a head and a tail.
    """

    def __init__(self, matrix: Any) -> None:
        self.head, self.tail = matrix, None
        if isinstance(matrix, DoubleDouble):
            self.head = _round_to_grid(matrix.high, 1.0, _HEAD_BITS)
            self.tail = (matrix.high - self.head) + matrix.low

    def apply(self, product: Product, v: Any) -> Any:
        """Return `product(matrix, v)`, where `product` contracts the first axis of `v`."""
        if self.tail is None:
            return product(self.head, v)
        # Each slice of `v` is short enough that its products with the head add up exactly.
        v = DoubleDouble.from_array(v)
        bits = max(_EXACT_BITS + 1 - _HEAD_BITS - math.ceil(math.log2(len(v.high))), 3)
        unit, slice_count = compute_unit_scale(jnp.abs(v.high).max(0)), -(-_HEAD_BITS // bits)
        roundings = [_round_to_grid(v.high, unit, bits * (i + 1)) for i in range(slice_count)]
        slices = [roundings[0], *(b - a for a, b in itertools.pairwise(roundings))]
        slices.append((v.high - roundings[-1]) + v.low)
        *exact, inexact = jnp.split(
            product(self.head, jnp.concatenate(slices, 1)), slice_count + 1, 1
        )
        return sum(exact[1:], two_sum(exact[0], inexact + product(self.tail, v.high)))


def count_slice_bits(length: int) -> int:
    """Return the bits in each slice of `multiply_slices`, for sums of `length` terms."""
    return (_EXACT_BITS - math.ceil(math.log2(max(length, 2)))) // 2


def multiply_slices(product: Product, rows: DoubleDouble, count: int) -> Any:
    """Return the bilinear `product(rows, rows)` as `DoubleDouble`s. No entry may exceed 2.

    Each of the `count` slices adds `count_slice_bits` bits of precision. The products of slices lie
    on grids coarse enough that they add up exactly, in any order.
    """
    bits, slices, remainders = count_slice_bits(len(rows.high)), [], [rows]
    for i in range(count):
        slices.append(_round_to_grid(remainders[i].high, 1.0, bits * (i + 1)))
        remainders.append(two_sum(remainders[i].high - slices[i], remainders[i].low))

    def sum_antidiagonal(lefts: list[Array], rights: list[Array]) -> Any:
        terms = map(product, lefts, reversed(rights), strict=True)
        return tree.map(lambda *parts: functools.reduce(operator.add, parts), *terms)

    exact = [sum_antidiagonal(slices[: i + 1], slices[: i + 1]) for i in range(count)]
    inexact = sum_antidiagonal(
        [*slices, remainders[-1].high], [remainder.high for remainder in remainders]
    )
    return tree.map(
        lambda first, *others: sum(others, DoubleDouble.from_array(first)), *exact, inexact
    )
