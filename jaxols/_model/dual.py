"""The n by n dual system, which serves wide fits, their ridge paths and kernel ridge."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._arrays import abs2, divide
from .._linalg.small import get_diagonal
from .problem import Problem


class DualPenalty(NamedTuple):
    """A ridge in dual form. For a design `A`, the coefficients are `g * A^H u + h * A^H r`, where

        H r + G u = y,   G r = 0,   G = A diag(g) A^H + rho I,   H = I + A diag(h) A^H.

    Unless some columns are penalised and others are not, `h` is zero, and `r` is the part of `y`
    that no coefficients can fit.
    """

    g: Array  # () or (p,)
    h: Array | None  # (p,)
    rho: Array  # ()

    @staticmethod
    def from_ridge(ridge: Array | None, dtype: Any) -> DualPenalty:
        if ridge is None or ridge.ndim == 0:
            rho = jnp.zeros((), dtype) if ridge is None else ridge
            return DualPenalty(jnp.ones((), dtype), None, rho)
        is_unpenalised, inverse = ridge == 0, divide(1, ridge)
        rho = jnp.where(is_unpenalised.any(), 0, lax.stop_gradient(ridge).max())
        g = jnp.where(is_unpenalised.any(), is_unpenalised, rho * inverse)
        return DualPenalty(g, jnp.where(is_unpenalised.any(), inverse, 0), rho)


class DualSpace(NamedTuple):
    """The vectors (n,) on which the dual Gram matrix of centred, weighted rows can be regular.

    They are orthogonal to `constant`, and zero in the rows of weight zero.
    """

    constant: Array  # (n,): the weighted column of ones, of unit norm. Zeros with no intercept.
    row_mask: Array  # (n,)
    dimension: Array

    @staticmethod
    def from_problem(problem: Problem, sqrt_weights: Array) -> DualSpace:
        """`sqrt_weights` (n,) may be in any precision, and have any common factor."""
        constant = sqrt_weights * divide(problem.intercept, jnp.sqrt(abs2(sqrt_weights).sum()))
        dimension = jnp.maximum(problem.row_mask.sum(dtype=jnp.int32) - problem.intercept, 0)
        return DualSpace(constant, problem.row_mask, dimension)

    @property
    def complement(self) -> Array:
        """(n, n): the orthogonal projector onto the other directions."""
        return self.constant * self.constant[:, None] + jnp.diag(~self.row_mask)

    def project(self, vectors: Array) -> Array:
        """Return the orthogonal projection of `vectors` (n, k) onto this space."""
        constant, vectors = self.constant[:, None], jnp.where(self.row_mask[:, None], vectors, 0)
        return vectors - constant * (constant * vectors).sum(0)

    def build_system(self, gram: Array, rho: Array) -> Array:
        """Return `gram + rho I` on this space, made regular along `constant` by a rank-one term.

        That term has no effect on solutions within the space, and adds to no diagonal entry more
        than its own size. Rows of weight zero stay zero.
        """
        gram += rho * (jnp.diag(self.row_mask) - self.constant * self.constant[:, None])
        vector = jnp.abs(get_diagonal(gram)) * self.constant
        return gram + divide(vector * vector[:, None], (vector * self.constant).sum())
