"""The typical magnitude of a set of rows, used to detect outliers that dominate its summary.

Outliers raise the rounding noise of the sums until columns appear dependent. `fit` verifies such a
dependence against the rows. A summary has no rows, so it uses these statistics instead.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax, tree

from .._arrays import abs2, argmax, compute_unit_scale, divide, get_epsilon, mask_rows
from .._execution.rows import map_shards
from .problem import Problem
from .summary import ColumnScales

_SAMPLE_ROWS = 1024  # Per device.


class SizeSums(NamedTuple):
    """Magnitude statistics of a sample of rows. They are additive over disjoint samples."""

    exponent_sum: Array  # (p,): the sum of the binary exponents of finite, nonzero entries.
    entry_count: Array  # (p,): the number of finite, nonzero entries.
    weight: Array  # The total weight, with the largest weight replaced by the mean of the others.

    @property
    def log_sizes(self) -> Array:
        """The base-2 logarithm of each column's geometric mean, (p,)."""
        return divide(self.exponent_sum, self.entry_count)

    @property
    def typical_squares(self) -> Array:
        """The sums of squares (p + 1,) of `[1 X]` if every row had the typical magnitude."""
        squares = jnp.where(self.entry_count > 0, jnp.exp2(2 * self.log_sizes), 0)
        return self.weight * jnp.pad(squares, (1, 0), constant_values=1)


def sum_sizes(X: Array, weights: Array | None, stride: Any) -> SizeSums:
    """Compute the statistics, in the real dtype of `X`, of a sample of one row per `stride`."""
    magnitudes, info = jnp.abs(mask_rows(weights, X)), jnp.finfo(X.dtype)
    is_counted = (magnitudes > 0) & (magnitudes < jnp.inf)
    biased_exponents = lax.bitcast_convert_type(magnitudes, f"int{info.bits}") >> info.nmant
    exponents = jnp.where(is_counted, biased_exponents - info.maxexp + 1, 0)
    weights = jnp.ones(len(X), info.dtype) if weights is None else weights.astype(info.dtype)
    row_count = (weights != 0).sum(dtype=info.dtype)
    without_heaviest = weights.at[argmax(weights)].set(0).sum()
    weight = jnp.where(
        row_count > 1, without_heaviest * divide(row_count, row_count - 1), weights.max()
    )
    return SizeSums(exponents.sum(0, info.dtype), is_counted.sum(0, info.dtype), weight * stride)


def sample_sizes(problem: Problem) -> tuple[SizeSums, SizeSums]:
    """Return the `SizeSums` of `X` and of `y`, from evenly spaced rows on each device."""

    def sample_shard(X: Array, y: Array, weights: Array | None) -> tuple[SizeSums, SizeSums]:
        stride = -(-len(X) // _SAMPLE_ROWS)
        X, y, weights = tree.map(lambda a: a[::stride], (X, y, weights))
        return sum_sizes(X, weights, stride), sum_sizes(y, weights, stride)

    shard_sums = map_shards(sample_shard, lax.stop_gradient(problem.rows), problem.devices)
    return tree.map(lambda a: a.sum(0), shard_sums)


def compute_typical_scales(problem: Problem) -> ColumnScales:
    """Return scales that bring each column's geometric mean, which is robust, close to 1."""
    return ColumnScales(*(compute_unit_scale(jnp.exp2(a.log_sizes)) for a in sample_sizes(problem)))


def is_outlier_artifact(
    null: Array, means: Array, squares: Array, typical_squares: Array, dtype: Any
) -> Array:
    """Return whether, for some dependence, typical rows are below `sqrt(eps)` of its terms' norm.

    Args:
        null: (m, r): null vectors of `[1 X]` as columns, or zeros.
        means: (m,): the column means; zero for the intercept column, or without an intercept.
        squares: (m,): the sums of squares about the origin; zero for the intercept column.
        typical_squares: (m,): `squares` if every row were typical, with the total weight first.
    """
    constants = (means[:, None] * null).sum(0)
    typical = typical_squares[0] * abs2(constants) + (
        typical_squares[1:, None] * abs2(null[1:])
    ).sum(0)
    return (typical < get_epsilon(dtype) * (squares[:, None] * abs2(null)).sum(0)).any()
