"""Checks that `K` is a matrix of inner products: square, symmetric and semidefinite."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import (
    compute_unit_scale,
    double_precision,
    get_epsilon,
    get_real_dtype,
    is_double,
    standard_promotion,
)
from .._autodiff import define_derivative
from .._execution.batches import run_in_float64
from .._execution.jit_cache import cached_jit
from .._execution.xla_hints import split_fusion
from .._linalg.small import get_diagonal
from .._model.alignment import align_rows, get_column_labels, get_row_index, select_columns
from .._model.conversion import as_numbers
from .._model.inputs import Data, check_data, raise_for_invalid
from .._model.penalty import add_ridge
from .._model.problem import Problem
from .._ops.dense import compute_adjoint, is_positive_definite

_compute_adjoint = define_derivative(compute_adjoint, compute_adjoint.reference)


def check_kernel(K: Any, y: Any, weights: Any) -> tuple[Data, Any]:
    """Return the validated `Data` and `K`, its columns in row order if the labels are the same."""
    if get_row_index(K) is not None and set(labels := tuple(map(str, K.index))) == set(
        get_column_labels(K) or ()
    ):
        K = select_columns("K", K, labels)
    K, y, weights = align_rows(K=K, y=y, weights=weights)
    array = as_numbers("K", K)
    if array.ndim != 2 or array.shape[0] != array.shape[1] or not array.size:
        raise ValueError(
            f"K must be square, the (n, n) inner products of one or more rows with each other, but "
            f"has shape {array.shape}. For features, use fit; for a batch, use jax.vmap."
        )
    # Validate a placeholder for `K`: inner products are accurate relative to their magnitude, so a
    # column of them need not vary.
    data = check_data(np.broadcast_to(False, array.shape), y, weights, names=("K", "y"))
    return data._replace(X=array), K


def build_kernel_problem(data: Data, intercept: bool) -> Problem:
    """Build the `Problem`. A lower-precision `K` keeps its dtype, which sets its rounding error."""
    problem = data._replace(ridge=None).to_problem(intercept)
    dtype = jax.dtypes.canonicalize_dtype(data.X.dtype)
    is_narrow = (
        jnp.issubdtype(dtype, jnp.floating)
        and 1 < dtype.itemsize < get_real_dtype(problem.dtype).itemsize
    )
    return dataclasses.replace(problem, X=jnp.asarray(data.X)) if is_narrow else problem


def mask_kernel(problem: Problem) -> Array:
    """Return `K` with zeros in the rows and columns of zero weight."""
    if problem.weights is None:
        return problem.X
    return jnp.where(problem.row_mask & problem.row_mask[:, None], problem.X, 0)


def symmetrize_kernel(problem: Problem) -> tuple[Problem, Array]:
    """Return `problem` with `K` masked and symmetrised, and whether `K` is valid up to rounding."""
    K = mask_kernel(problem)
    symmetric = split_fusion(K / 2 + _compute_adjoint(K) / 2)
    with double_precision():
        violations = _find_violations(*lax.stop_gradient((K, symmetric)))
    return dataclasses.replace(problem, X=symmetric), ~(violations[0] | violations[1])


def _get_tolerance(K: Array) -> float:
    """Return the tolerance relative to `K`'s diagonal. For float64 it allows float32 rounding."""
    float32_epsilon = get_epsilon(jnp.float32)
    if is_double(K.dtype):
        return 2 * float32_epsilon * len(K) ** 0.5
    return max(
        float32_epsilon**0.5, 4 * len(K) * float32_epsilon, get_epsilon(K.dtype) * len(K) ** 0.5
    )


@run_in_float64
def _find_violations(K: Array, symmetric: Array) -> tuple[Array, Array]:
    """Return `(is_asymmetric, is_indefinite)` for `K`, whose symmetric part is `symmetric`."""
    tolerance, dtype = _get_tolerance(K), jnp.promote_types(K.dtype, jnp.float32)
    K, symmetric = K.astype(dtype), symmetric.astype(dtype)
    scale = compute_unit_scale(get_diagonal(K).max())
    row_tolerance = (
        tolerance * jnp.abs(get_diagonal(K)) * scale + 16 * get_epsilon(K.dtype) * len(K) ** 0.5
    )
    scale, row_tolerance = split_fusion((scale, row_tolerance))
    is_within_tolerance = (
        2 * jnp.abs(K - symmetric) * scale
        <= jnp.sqrt(row_tolerance) * jnp.sqrt(row_tolerance)[:, None]
    )
    return ~is_within_tolerance.all(), ~is_positive_definite(
        add_ridge(symmetric * scale, row_tolerance)
    )


def raise_for_kernel(data: Data, name: str) -> None:
    """Raise for an invalid argument or an asymmetric or indefinite `K`. `name` is the penalty's."""
    with standard_promotion():
        problem = jax.lax.stop_gradient(build_kernel_problem(data, False))
        K = np.asarray(mask_kernel(problem))
        raise_for_invalid(data._replace(X=K), ("K", "y", "weights", name))
        is_asymmetric, is_indefinite = map(
            bool, cached_jit(1)(_find_violations)(K, K / 2 + K.T.conj() / 2)
        )
    if is_asymmetric:
        i, j = np.unravel_index(np.abs(K - K.T.conj()).argmax(), K.shape)
        raise ValueError(
            f"K is not symmetric: K[{i}, {j}] is {K[i, j]}, but K[{j}, {i}] is {K[j, i]}. Compute "
            "it from one set of rows, in one order."
        )
    if is_indefinite:
        min_eigenvalue = np.linalg.eigvalsh(K.astype(problem.dtype))[0]
        raise ValueError(
            f"K is not positive semidefinite: its least eigenvalue is {min_eigenvalue:.3g}. "
            "Use a kernel that is an inner product, and not a distance, or clip its eigenvalues."
        )
