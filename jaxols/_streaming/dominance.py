"""Propagates the typical row size of a `Moments` through merges and decay.

It is stored as the dominance: the number of bits by which outliers have raised the total weight,
and each column's size, above the typical values. The dominance is zero for a summary in an older
format, and decay does not change it.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._arrays import divide, get_epsilon

_MAX_BITS = 400


class TypicalSizes(NamedTuple):
    weight: Array  # The total weight, without the excess of outlier weights.
    log_sizes: Array  # (p,): base-2 logarithms of the geometric means. Not finite if unknown.
    row_count: Array


def encode_dominance(typical: TypicalSizes, weight: Array, sizes: Array) -> Array:
    """Return the dominance (p + 1,) of rows with total `weight` and column `sizes` (p,)."""
    bits = jnp.append(jnp.log2(weight / typical.weight), jnp.log2(sizes) - typical.log_sizes)
    return jnp.where(jnp.isfinite(bits), jnp.clip(bits, 0, _MAX_BITS), 0)


def decode_dominance(bits: Array, weight: Array, sizes: Array, row_count: Array) -> TypicalSizes:
    return TypicalSizes(weight * jnp.exp2(-bits[0]), jnp.log2(sizes) - bits[1:], row_count)


def merge_typical_sizes(a: TypicalSizes, b: TypicalSizes, dtype: Any) -> TypicalSizes:
    """Return the weighted average of `a` and `b`, in which decayed rows count less."""

    def get_weight(side: TypicalSizes, other: TypicalSizes) -> Array:
        """Return `side.weight`, or 0 if `side` has fewer rows but over 1/eps times the weight."""
        is_outlier = (side.row_count < other.row_count) & (other.weight > 0)
        return jnp.where(
            is_outlier & (other.weight < get_epsilon(dtype) * side.weight), 0, side.weight
        )

    weights = jnp.stack([get_weight(a, b), get_weight(b, a)])
    log_sizes = jnp.stack([a.log_sizes, b.log_sizes])
    column_weights = jnp.where(jnp.isfinite(log_sizes), weights[:, None], 0)
    means = divide(
        jnp.where(column_weights > 0, column_weights * log_sizes, 0).sum(0), column_weights.sum(0)
    )
    return TypicalSizes(
        weights.sum(), jnp.where(column_weights.any(0), means, jnp.inf), a.row_count + b.row_count
    )
