"""How the references shift, scale and weight a block of rows."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import argmax, get_real_dtype, mask_rows, to_precision
from .._execution.rows import map_shards
from .._execution.xla_hints import materialize_once
from .._linalg.small import take_at_maximum
from .records import Rows, Transform


class Block(NamedTuple):
    """Some rows less their shifts, and times the roots of their weights."""

    x: Array  # (n, p)
    y: Array  # (n, k)
    sqrt_weights: Array  # (n,): the column of ones.


def compute_sqrt_weights(weights: Array | None, rows: Array) -> Array:
    """The factor on each row that turns a weighted problem into a plain one."""
    dtype = get_real_dtype(rows.dtype)
    if weights is None:
        return jnp.ones(len(rows), dtype)
    if weights.dtype == bool:
        return weights.astype(dtype)
    return jnp.where(weights == 0, 0, jnp.sqrt(jnp.where(weights == 0, 1, weights).astype(dtype)))


def weight_rows(weights: Array | None, rows: Array) -> Array:
    """The rows of the plain problem."""
    if weights is None or weights.dtype == bool:
        return mask_rows(weights, rows)
    return mask_rows(weights, rows) * compute_sqrt_weights(weights, rows)[:, None]


def scale_rows(transform: Transform, X: Array, y: Array) -> tuple[Array, Array]:
    if transform.scale_x is None or transform.scale_y is None:
        return X, y
    return X * transform.scale_x, y * transform.scale_y


def build_block(transform: Transform, X: Array, y: Array, weights: Array | None) -> Block:
    X, y = scale_rows(transform, X, y)
    x, y = weight_rows(weights, X - transform.shift_x), weight_rows(weights, y - transform.shift_y)
    return Block(x, y, compute_sqrt_weights(weights, x))


def select_shifts(rows: Rows, intercept: bool, devices: int, dtype: Any) -> tuple[Array, Array]:
    """For each column of `X` and `y`, one of its own values in `dtype`; zeros if no `intercept`.

    Subtracting it keeps sums of squares from cancelling, and makes a constant column zero.
    It is the median of three of the heaviest rows, so that one outlier does not set it.
    """
    if not intercept:
        return to_precision(tuple(jnp.zeros(a.shape[1], rows.y.dtype) for a in rows[:2]), dtype)

    def select_in_shard(X: Array, y: Array, weights: Array | None) -> tuple:
        if weights is None:
            indices: Any = 0, len(X) // 2, -1
            return jnp.ones(()), *(_compute_median(*(a[i] for i in indices)) for a in (X, y))
        # The heaviest of every third row, unless the heaviest of all is twice as heavy.
        thirds = jnp.pad(weights, (0, -len(weights) % 3)).reshape(-1, 3)
        indices, tops = take_at_maximum(thirds, thirds)
        indices = 3 * indices + np.arange(3, dtype=np.int32)
        indices = jnp.where(tops > tops.max() / 2, indices, take_at_maximum(tops, indices)[1])
        return tops.max(), *(
            jnp.where(tops.max() > 0, _compute_median(*a[indices]), 0) for a in (X, y)
        )

    heaviest, x, y = map_shards(select_in_shard, lax.stop_gradient(rows), devices)
    lane = 0 if len(heaviest) == 1 else argmax(heaviest)
    return materialize_once(to_precision((x[lane], y[lane]), dtype))


def _compute_median(first: Array, middle: Array, last: Array) -> Array:
    if jnp.iscomplexobj(middle):
        return middle
    return jnp.clip(middle, jnp.minimum(first, last), jnp.maximum(first, last))
