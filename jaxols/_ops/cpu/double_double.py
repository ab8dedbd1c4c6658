"""Double-double arithmetic on vectors. A number is the pair of its high and low parts."""

from .compiler import inline
from .simd import Vector, fma, load, store, two_sum
from .structs import Pointer


@inline
def add(a: Vector, a_low: Vector, b: Vector, b_low: Vector) -> tuple[Vector, Vector]:
    total, error = two_sum(a, b)
    return two_sum(total, error + (a_low + b_low))


@inline
def multiply(a: Vector, a_low: Vector, b: Vector, b_low: Vector) -> tuple[Vector, Vector]:
    product = a * b
    return product, fma(a, b_low, fma(a_low, b, fma(a, b, -product)))


@inline
def add_product(
    total: Vector, error: Vector, a: Vector, a_low: Vector, b: Vector, b_low: Vector
) -> tuple[Vector, Vector]:
    """Add `(a + a_low) * (b + b_low)` to `total + error`, where `total` includes an offset."""
    updated = fma(a, b, total)
    return updated, error + fma(a, b_low, fma(a_low, b, fma(a, b, total - updated)))


@inline
def accumulate(high: Pointer, low: Pointer, index: int, value: Vector, value_low: Vector) -> None:
    """Add a double-double vector to the one at `index` of `high` and `low`."""
    total, error = add(load(high, index), load(low, index), value, value_low)
    store(high, index, total)
    store(low, index, error)
