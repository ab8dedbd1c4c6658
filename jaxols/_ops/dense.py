"""Operations on a square matrix of any size: a Cholesky solve, eigenpairs and the adjoint."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from .._execution.xla_hints import split_fusion
from .primitive import Operation, describe_real

# Smaller matrices use jaxlib's LAPACK. Above this range, the workspace size overflows 32 bits.
_KERNEL_EIGEN_SIZES = range(64, 32_000)


def _solve_by_cholesky(matrix: Array, y: Array) -> dict[str, Array]:
    """Return the `z` (n, k) with `matrix @ z = y`. NaN unless `matrix` is positive definite."""
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return {"z": jax.scipy.linalg.cho_solve((lower, True), y.astype(matrix.dtype))}


def _decompose(matrix: Array) -> tuple[Array, Array]:
    """Return the ascending eigenvalues of a finite float64 `matrix`, and a row for each vector."""
    # LAPACK reads the transpose without a copy.
    vectors, values = lax.linalg.eigh(matrix.mT.conj(), symmetrize_input=False)
    return values, vectors.mT


def _transpose_in_tiles(matrix: Array, **_: Any) -> Array:
    """Write the transpose in row-major order. Fused into its user, it would miss the cache."""
    return split_fusion(with_layout_constraint(matrix.T, Layout((0, 1))))


def _describe_solution(matrix: Any, y: Any) -> Any:
    return {"z": jax.ShapeDtypeStruct(y.shape, matrix.dtype)}


solve_positive_definite = Operation(
    "solve_positive_definite",
    _solve_by_cholesky,
    _describe_solution,
    "jaxols._ops.cpu.lapack:solve_positive_definite",
    merges_targets=True,
)
decompose_symmetric = Operation(
    "decompose_symmetric",
    _decompose,
    lambda matrix: (describe_real(matrix.shape[0]), matrix),
    "jaxols._ops.cpu.lapack:decompose_symmetric",
    lambda matrix: matrix.shape[0] in _KERNEL_EIGEN_SIZES,
)
compute_adjoint = Operation(
    "adjoint", lambda matrix: matrix.T.conj(), lambda matrix: matrix, _transpose_in_tiles
)


def is_positive_definite(matrix: Array) -> Array:
    zeros = jnp.zeros((len(matrix), 1), matrix.dtype)
    return jnp.isfinite(solve_positive_definite(matrix, zeros)["z"]).all()
