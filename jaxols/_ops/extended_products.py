"""Cross-products in double-double arithmetic, which give float64 rows twice their digits."""

from typing import Any

import jax.numpy as jnp
from jax import Array, tree

from .._arrays import adjoint_matmul, compute_unit_scale, mask_rows
from .._execution.rows import reduce_rows
from .._linalg import extended
from .._linalg.cross import Sums
from .._linalg.extended import DoubleDouble, scale_exactly, two_sum
from .blocks import compute_sqrt_weights, scale_rows
from .primitive import Operation, describe_float64, describe_real
from .records import Rows, Transform

SPLIT_ERROR_RATIO = 2.0**-20
_EXTRA_BITS = 48  # The reference's precision beyond float64.


def _sum_slices(rows: Rows, transform: Transform, *, devices: int, is_split: bool = False) -> Sums:
    """Return `A^H A`, `A^H y` and the squares of `y` as `DoubleDouble`s.

    The square roots of the weights are rounded to float64, and all other arithmetic is extended.
    If `is_split`, the error may be `SPLIT_ERROR_RATIO` times the bound for float64 sums.
    """
    m, shifts = rows.sizes[1] + 1, jnp.pad(jnp.concatenate(transform[:2]), (1, 0))

    def shift_and_weight(X: Array, y: Array, weights: Array | None) -> DoubleDouble:
        X, y = scale_rows(transform, X, y)
        block = two_sum(jnp.concatenate([jnp.ones((len(X), 1), y.dtype), X, y], 1), -shifts)
        block = tree.map(lambda a: mask_rows(weights, a), block)
        if weights is None or weights.dtype == bool:
            return block
        return block * compute_sqrt_weights(weights, block.high)[:, None]

    def compute_products(a: Array, b: Array) -> tuple[Array, Array]:
        return adjoint_matmul(a[:, :m], b), (a[:, m:].conj() * b[:, m:]).sum(0)

    def find_maxima(*block: Any) -> Array:
        return jnp.abs(shift_and_weight(*block).high).max(0)

    def sum_block(*block: Any) -> tuple:
        slice_count = -(-_EXTRA_BITS // extended.count_slice_bits(len(block[0])))
        scaled = scale_exactly(shift_and_weight(*block), scale)
        return extended.multiply_slices(compute_products, scaled, slice_count)

    operands = rows[:2], rows.weights, devices
    scale = compute_unit_scale(reduce_rows(find_maxima, *operands, merge=jnp.maximum))
    products, squares = reduce_rows(sum_block, *operands, merge=extended.add_trees, copies=8)
    products = tree.map(lambda a: a / scale[:m, None] / scale, products)
    squares = tree.map(lambda a: a.real / scale[m:] / scale[m:], squares)
    return Sums(products[:, :m], products[:, m:], squares)


def _describe_sums(rows: Rows, **_: Any) -> Any:
    m, k, y = rows.sizes[1] + 1, rows.sizes[2], rows.y
    parts: Any = describe_float64(y, m, m), describe_float64(y, m, k), describe_real(k)
    return Sums._make(DoubleDouble(a, a) for a in parts)


def _multiply_adjoint(matrix: DoubleDouble, vectors: DoubleDouble) -> DoubleDouble:
    """Return `matrix^H vectors`, for `matrix` (n, m) and `vectors` (n, k)."""
    return extended.sum_double_double_products(matrix.conj()[:, :, None], vectors[:, None])


def _describe_product(matrix: DoubleDouble, vectors: DoubleDouble) -> Any:
    part: Any = describe_float64(vectors.high, matrix.high.shape[1], vectors.high.shape[1])
    return DoubleDouble(part, part)


compute_extended_products = Operation(
    "extended_products",
    _sum_slices,
    _describe_sums,
    "jaxols._ops.cpu.extended_products:compute_extended_products",
    merges_targets=True,
)
multiply_extended = Operation(
    "multiply_extended",
    _multiply_adjoint,
    _describe_product,
    "jaxols._ops.cpu.extended_products:multiply_extended",
)
