"""Singular values and leading singular subspaces, with derivatives that stay finite at ties."""

import jax.numpy as jnp
from jax import Array, lax

from ._arrays import (
    abs2,
    adjoint_matmul,
    compute_unit_scale,
    divide,
    get_epsilon,
    is_double,
    matmul,
    sqrt,
    to_precision,
)
from ._autodiff import attach_tangents
from ._execution.batches import compute_if_any
from ._linalg.small import get_diagonal
from ._model.design import Design, compute_column_scales
from ._model.problem import Problem
from ._model.summary import ColumnScales


def _compute_singular_pairs(args: tuple[Problem]) -> tuple[Array, Array]:
    """Return the singular values (p,) and right singular vectors (p, p) of the problem's `X`.

    Use the float64 Gram matrix if its error bound allows, and otherwise a blocked QR.
    """
    (problem,) = args
    dtype, units = problem.dtype, None
    unit: Array | float = 1.0
    if is_double(dtype):
        unit = compute_column_scales(problem).x.min()
        units = ColumnScales(unit, unit)
    design = Design.from_problem(problem, units)

    def compute_svd(matrix: Array) -> tuple[Array, Array]:
        # LAPACK may never return from a matrix that is not finite.
        is_finite = jnp.isfinite(matrix).all()
        _, values, vectors = jnp.linalg.svd(jnp.where(is_finite, matrix, 0), full_matrices=False)
        return jnp.where(is_finite, values, jnp.nan), vectors.mT.conj()

    squares, vectors = compute_svd(design.summarise_centred().xx)
    # By Weyl's inequality, this bounds the error of each square.
    is_accurate = (
        design.rounding * squares.sum()
        < (1e-10 if is_double(dtype) else get_epsilon(dtype)) * squares[-1]
    )
    values, vectors = compute_if_any(
        ~is_accurate,
        lambda: compute_svd(design.compute_r_factor()[:, 1:]),
        (sqrt(squares), vectors),
    )
    return to_precision((values / unit, vectors), dtype)


class SingularValues:
    """The differentiable singular values of a matrix with at least as many rows as columns.

    The decomposition is a constant. Derivatives come from the Gram matrix in its basis, which
    is diagonal at the unperturbed `matrix`.
    """

    def __init__(self, matrix: Array, devices: int) -> None:
        primal = lax.stop_gradient(matrix)
        problem = Problem(primal, jnp.zeros_like(primal[:, :1]), intercept=False, devices=devices)
        self._values, self._right = problem.tile_batches(_compute_singular_pairs)((problem,))
        self._unit = compute_unit_scale(self._values[0])
        rotated = matmul(matrix, self._right) * self._unit
        self._gram = adjoint_matmul(rotated, rotated)
        self._squares = (self._values * self._unit) ** 2
        self._gaps = self._squares[:, None] - self._squares

    @property
    def values(self) -> Array:
        """The singular values in descending order, with derivatives correct to second order."""
        is_distinct = (
            jnp.abs(self._gaps) > 16 * get_epsilon(self._gaps.dtype) * self._squares[:, None]
        )
        second_order_term = divide(abs2(self._gram), jnp.where(is_distinct, self._gaps, 0)).sum(1)
        squares = attach_tangents(self._squares, get_diagonal(self._gram) + second_order_term)
        return attach_tangents(self._values, sqrt(squares) / self._unit)

    def compute_subspace(self, mask: Array) -> Array:
        """Return columns that span the right singular vectors in `mask`. The others are zero."""
        is_coupling = ~mask[:, None] & mask
        jacobian_diagonal = jnp.where(is_coupling, self._gaps, 1)
        leading = jnp.diag(mask).astype(self._gram.dtype)

        def compute_invariance_error(perturbation: Array) -> Array:
            """Return zero if `leading + perturbation` spans an invariant subspace of `_gram`."""
            coupling = jnp.where(is_coupling, perturbation, 0)
            image = matmul(self._gram, leading + coupling)
            return jnp.where(is_coupling, image - matmul(coupling, image), perturbation)

        def apply_inverse(_: object, v: Array) -> Array:
            return v * divide(1, jacobian_diagonal)

        perturbation = lax.custom_root(
            compute_invariance_error,
            jnp.zeros_like(leading),
            lambda _, root: root,
            lambda jacobian, v: lax.custom_linear_solve(jacobian, v, apply_inverse, apply_inverse),
        )
        return matmul(self._right, leading + perturbation)
