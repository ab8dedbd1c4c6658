"""The products of a residual with the columns, from the rows themselves."""

from typing import Any

import jax.numpy as jnp
from jax import Array, tree

from .._arrays import abs2, compute_unit_scale, is_double, mask_rows, matmul
from .._execution.rows import reduce_rows
from .._linalg.cross import concatenate_columns
from .._linalg.extended import (
    DoubleDouble,
    SlicedMatrix,
    add_trees,
    round_to_float64,
    scale_exactly,
    split_head_and_tail,
    two_sum,
)
from .._linalg.skinny import multiply_adjoint_skinny
from .._linalg.small import sum_each
from .blocks import build_block, compute_sqrt_weights, scale_rows
from .gpu import support
from .primitive import Operation, describe_float64, describe_real
from .records import Residual, Rows, Transform

# With the 24 of float32, this leaves 17 bits for a sum and its spread of exponents.
_HEAD_BITS = 12
# The kernel always works in double-double. For more targets, plain matrix products are faster.
_MAX_PLAIN_TARGETS = 8


def _multiply_residual(
    rows: Rows, transform: Transform, z: Any, column_squares: Array, *, devices: int
) -> Residual:
    """For `r = y - A @ z`: in float64, or with 33 more bits if `z` (m, k) is a `DoubleDouble`.

    `column_squares` (m,) is the diagonal of `A^H A`.
    """
    if isinstance(z, DoubleDouble):
        return _multiply_in_slices(rows, transform, z, column_squares, devices)

    def summarise(*arrays: Any) -> Residual:
        block = build_block(transform, *arrays)
        root = block.sqrt_weights[:, None]
        residual = block.y - root * z[0] - matmul(block.x, z[1:])
        # Rounding in the products is amplified by the square of the condition number. Those of
        # float32 columns with a short head add up almost exactly.
        parts = (
            (residual,) if is_double(rows.y.dtype) else split_head_and_tail(residual, _HEAD_BITS)
        )
        products = multiply_adjoint_skinny(block.x, jnp.concatenate(parts, 1))
        squares, *totals = sum_each(abs2(residual), *(root * part for part in parts))
        gradient = [jnp.atleast_2d(sum(a)) for a in (totals, jnp.split(products, len(parts), 1))]
        return Residual(jnp.concatenate(gradient), squares)

    return reduce_rows(summarise, rows[:2], rows.weights, devices, copies=2, square=False)


def _multiply_in_slices(
    rows: Rows, transform: Transform, z: DoubleDouble, column_squares: Array, devices: int
) -> Residual:
    scale = compute_unit_scale(jnp.sqrt(column_squares))
    z, shift_x = scale_exactly(z, 1 / scale[:, None]), jnp.pad(transform.shift_x, (1, 0))

    def summarise(X: Array, y: Array, weights: Array | None) -> Residual:
        # The root of a weight is not exact. The power of two below it is, and bounds the row.
        unit = compute_unit_scale(compute_sqrt_weights(weights, y))[:, None]
        power = mask_rows(weights, 1 / unit)

        def shift_exactly(values: Array, shift: Array, scale: Any) -> DoubleDouble:
            return tree.map(
                lambda a: mask_rows(weights, a * scale * power), two_sum(values, -shift)
            )

        X, y = scale_rows(transform, X, y)
        # Without an intercept the sum of squares of the ones is zero, and so are they.
        columns = SlicedMatrix(
            shift_exactly(
                concatenate_columns(jnp.full(len(X), column_squares[0] != 0), X), shift_x, scale
            )
        )
        residual = plain = shift_exactly(y, transform.shift_y, 1) - columns.apply(matmul, z)
        if weights is not None and weights.dtype != bool:
            residual = plain * (weights[:, None] * unit * unit)
        squares = DoubleDouble.from_array((plain.high.conj() * residual.high).real.sum(0))
        return Residual(columns.apply(multiply_adjoint_skinny, residual), squares)  # type: ignore[arg-type]

    sums = reduce_rows(summarise, rows[:2], rows.weights, devices, merge=add_trees, copies=4)
    gradient, squares = round_to_float64(sums)
    return Residual(gradient / scale[:, None], squares)


def _describe(rows: Rows, **_: Any) -> Any:
    m, k = rows.X.shape[1] + 1, rows.y.shape[1]
    return Residual._make([describe_float64(rows.y, m, k), describe_real(k)])


compute_residual_products = Operation(
    "residual_products",
    _multiply_residual,
    _describe,
    "jaxols._ops.cpu.residual_products:compute_residual_products",
    lambda rows, z, **_: isinstance(z, DoubleDouble) or rows.y.shape[1] <= _MAX_PLAIN_TARGETS,
    merges_targets=True,
    cuda="jaxols._ops.gpu.lowerings:compute_residual_products",
    prefers_cuda=support.supports_residual_products,
)
