"""A singular value decomposition with accurate small values, for rows of very different sizes.

It uses only LAPACK routines that `jax.export` accepts and that have a GPU implementation.
See Demmel, Gu, Eisenstat, Slapničar, Veselić and Drmač (1999), "Computing the singular value
decomposition with high relative accuracy".
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._arrays import abs2, argmax, compute_unit_scale, divide, get_epsilon, matmul, norm
from .._execution import control
from .._execution.batches import compute_if_any
from .small import take_index


def compute_graded_svd(matrix: Array, rank: Array, dtype: Any) -> tuple[Array, Array, Array]:
    """Return `(left, values, right)` with `matrix = left diag(values) right^H`, for tall `matrix`.

    The largest `rank` values have the relative accuracy that data of `dtype` needs.
    """
    matrix = jnp.where(jnp.isfinite(matrix).all(), matrix, 0)
    sizes = jnp.abs(matrix).max(1)
    scale, order = compute_unit_scale(sizes.max()), jnp.argsort(-sizes)
    rows = matrix[order] * scale
    left, values, right = lax.linalg.svd(rows, full_matrices=False)
    # LAPACK's errors are relative to the largest value, so it resolves those above this fraction.
    min_fraction = get_epsilon(matrix.dtype) / (10 * get_epsilon(dtype) ** 0.8)
    first = left, values, right.mT.conj()
    needs_refinement = values[rank - 1] < min_fraction * values[0]
    left, values, right = compute_if_any(
        needs_refinement, lambda: _refine_by_levels(rows, first, rank, min_fraction), first
    )
    return left[jnp.argsort(order)], values / scale, right


def _refine_by_levels(rows: Array, first: tuple, rank: Array, min_fraction: float) -> tuple:
    """Refine the SVD `first` by resolving the largest remaining values, until `rank` are resolved.

    A rotation of the columns, and a pivoted QR of sorted rows, have small errors relative to each
    row. The trailing block of the triangular factor holds the remaining values, at their own scale.
    """
    index = jnp.arange(rows.shape[1], dtype=jnp.int32)
    eye = jnp.eye(len(index), dtype=rows.dtype)
    # Unless a value is entirely lost in rounding, the rotations leave the columns sorted.
    needs_pivoting = first[1][rank - 1] < 1024 * get_epsilon(rows.dtype) * first[1][0]

    def step(carry: tuple) -> tuple:
        (_, _, right), r_factor, offset = carry
        in_block = (index >= offset) & (index >= offset)[:, None]
        block = jnp.where(in_block, r_factor, 0)
        block *= compute_unit_scale(jnp.abs(block).max())
        # A diagonal above all of the block's values keeps the resolved columns at their indices.
        rotation = lax.linalg.svd(jnp.where(in_block, block, (2 * norm(block, None) + 1) * eye))[2]
        right = matmul(right, jnp.where(in_block, rotation.mT.conj(), eye))
        rotated = matmul(rows, right)
        pivots = compute_if_any(needs_pivoting, lambda: _compute_pivot_order(rotated), index)
        left, r_factor = lax.linalg.qr(rotated[:, pivots], full_matrices=False)
        signs, values = _compute_nonzero_sign(r_factor.diagonal()), jnp.abs(r_factor.diagonal())
        resolved = (values >= min_fraction * take_index(values, offset)).sum(dtype=jnp.int32)
        return (
            (left * signs, values, right[:, pivots]),
            r_factor,
            jnp.maximum(resolved, offset + 1),
        )

    start = first, eye * first[1], jnp.int32(0)
    return control.while_loop(lambda carry: carry[2] < rank, step, start)[0]


def _compute_nonzero_sign(a: Array) -> Array:
    return jnp.where(a == 0, 1, jnp.sign(a))


def _compute_pivot_order(matrix: Array) -> Array:
    """Return the column order of Householder QR with pivoting on the largest column norm."""
    rows, columns = (jnp.arange(length, dtype=jnp.int32) for length in matrix.shape)

    def reflect(carry: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], Array]:
        trailing, pending = carry
        trailing *= compute_unit_scale(jnp.abs(trailing).max())
        pivot_index = argmax(jnp.where(pending, abs2(trailing).sum(0), -1))
        v, pending = trailing[:, pivot_index], pending & (columns != pivot_index)
        v += jnp.where(rows == j, _compute_nonzero_sign(v[j]) * norm(v), 0)
        trailing -= v[:, None] * divide(2 * matmul(v.conj()[None], trailing), abs2(v).sum())
        return (jnp.where((rows > j)[:, None] & pending, trailing, 0), pending), pivot_index

    return control.scan(reflect, (matrix, columns >= 0), columns)[1]
