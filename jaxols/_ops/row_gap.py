"""Whether the rows differ along a direction, by more than a margin for each entry."""

import jax.numpy as jnp
from jax import Array, tree

from .._arrays import mask_rows, to_float64
from .._execution.rows import reduce_rows
from .._linalg.small import max_each, multiply_small_pairs
from .primitive import Operation, describe_real


def _measure_gap(
    X: Array,
    weights: Array | None,
    scale_x: Array | None,
    direction: Array,
    margins: Array,
    *,
    intercept: bool,
    devices: int,
) -> Array:
    """The gap between the intervals `x @ direction ± abs(x) @ margins` of the rows `X * scale_x`.

    It is positive if they have no point in common or, with no `intercept`, if one excludes zero.
    """

    def bound_block(X: Array, weights: Array | None) -> list[Array]:
        """The greatest lower end of the intervals, and minus the least upper end."""
        X = to_float64(mask_rows(weights, X if scale_x is None else X * scale_x))
        along, margin = multiply_small_pairs(X, direction[:, None], jnp.abs(X), margins[:, None])
        margin = margin if weights is None else jnp.where(weights[:, None] != 0, margin, jnp.inf)
        return max_each(along.real - margin, -along.real - margin)

    low, high = reduce_rows(
        bound_block,
        (X,),
        weights,
        devices,
        merge=lambda *a: tree.map(jnp.maximum, *a),
        empty=-jnp.inf,
        copies=4,
        square=False,
    )
    return (low + high if intercept else jnp.maximum(low, high))[0]


measure_row_gap = Operation(
    "row_gap", _measure_gap, lambda **_: describe_real(), "jaxols._ops.cpu.row_gap:measure_row_gap"
)
