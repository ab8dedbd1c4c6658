"""The ridge solutions for a matrix `K` of inner products, held as its eigenvectors."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._arrays import abs2, adjoint_matmul, matmul
from ..._exported import exported_as
from .spectrum import solve_coupled


@exported_as("jaxols.KernelSpectrum")
class KernelSpectrum(NamedTuple):
    """The centred, weighted `K * unit` as `U diag(eigenvalues) U^H`, with a `Spectrum`'s methods.

    The dual coefficients are `root * U x`, where `(eigenvalues + ridge * unit) x = effects * unit`.
    Derivatives keep the basis and fill in `coupling`.
    """

    eigenvalues: Array  # (n,)
    effects: Array  # (n, k): `U^H` times the centred, weighted targets.
    vectors: Array  # (n, n): `U`, centred.
    coupling: Array  # (n, n): zero.
    root: Array  # (n,): the square roots of the weights.
    unit: Array
    noise: Array  # Eigenvalues up to this value may be rounding error in `K`.
    floor: Array  # Such eigenvalues are dropped if `ridge * unit <= floor`.
    rank: Array
    mean: Array  # (n,): the weighted mean of the rows of `K`.
    shift_y: Array
    mean_y: Array

    @property
    def within_rank(self) -> Array:
        return jnp.ones(len(self.root), bool)

    @property
    def column_norms(self) -> Array:
        """(n,): an upper bound on the norm of each centred column of `K`."""
        return jnp.full(len(self.root), self.eigenvalues[0] / self.unit / self.root.max())

    def find_dropped(self, ridge: Array) -> Array:
        return (self.eigenvalues <= self.noise) & (
            lax.stop_gradient(ridge) * self.unit <= self.floor
        )

    def solve(self, ridge: Array, v: Array, fallback: Array | float = 0.0) -> Array:
        """Solve along `v`'s last axis. Dropped directions divide by `fallback`, or give zero."""
        diagonal = jnp.where(
            self.find_dropped(ridge), fallback, self.eigenvalues + ridge * self.unit
        )
        return solve_coupled(diagonal, self.coupling, v)

    def compute_coordinates(self, ridge: Array, effects: Array) -> Array:
        return self.solve(ridge, effects)

    def compute_loadings(self, K: Array) -> Array:
        """Return the map from coordinates to centred predictions for the rows of `K`."""
        return matmul(
            jnp.where(self.root != 0, K - self.mean, 0) * (self.root * self.unit), self.vectors
        )

    def compute_parameters(self, ridges: Array) -> tuple[Array, Array, Array]:
        """Return `coef`, the intercept and `rss` for `ridges`, (k,), one per target."""
        x = jax.vmap(self.compute_coordinates, (0, 1), 1)(ridges, self.effects)
        coef = matmul(self.vectors, x) * (self.root * self.unit)[:, None]
        intercept = (
            self.shift_y - adjoint_matmul(self.mean.conj()[:, None], coef)[0]
        ) + self.mean_y
        dropped_effects = jax.vmap(self.find_dropped, out_axes=1)(ridges) * self.effects
        return coef, intercept, abs2(x * (ridges * self.unit) + dropped_effects).sum(0)
