"""The ridge solutions for every penalty, held as a singular value decomposition."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from ..._arrays import (
    abs2,
    adjoint_matmul,
    compute_unit_scale,
    divide,
    einsum,
    matmul,
    standard_promotion,
)
from ..._exported import exported_as
from ..._model.problem import Problem
from ..._model.solution import Estimates, Solution, to_status
from ..._model.status import Status
from ..._ops.blocks import weight_rows


@exported_as("jaxols.Spectrum")
class Spectrum(NamedTuple):
    """The centred, weighted rows as `U diag(values) Q^H`, and the targets as `U effects`.

    `Q` is `directions^H`, times `mix` unless that is `None`; a wide problem thus avoids forming the
    product. If the columns were standardised, `directions` include the scaling and apply to the
    unscaled columns. Singular vectors have no derivative at ties, so derivatives hold the basis
    fixed and go into `coupling`. Beyond `rank`, `values` are one and affect only derivatives.
    """

    values: Array  # (r,), descending.
    effects: Array  # (r, k)
    directions: Array  # (r, p)
    mix: Array | None  # (r, r)
    coupling: Array  # (r, r): `Q^H Q - I`, which is zero but has derivatives.
    rank: Array
    shift: Array  # The means are `shift + mean` for `X`, and `shift_y + mean_y` for `y`.
    mean: Array
    shift_y: Array
    mean_y: Array

    @property
    def within_rank(self) -> Array:
        return jnp.arange(len(self.values), dtype=jnp.int32) < self.rank

    @property
    def column_norms(self) -> Array:
        """(p,): roughly an upper bound on the norm of each centred column."""
        factors = jnp.abs(self.directions).max(0)
        return divide(self.values[0], factors) if self.mix is None else self.values[0] + 0 * factors

    def compute_relative_ridge(self, ridge: Array) -> Array:
        """Return `ridge / values**2`, capped to avoid overflow."""
        return jnp.minimum(ridge / self.values / self.values, jnp.finfo(ridge.dtype).max ** 0.8)

    def solve(self, ridge: Array, v: Array) -> Array:
        """Apply the inverse of `Q^H Q + ridge / values**2` to the last axis of `v`."""
        return solve_coupled(
            self.within_rank + self.compute_relative_ridge(ridge), self.coupling, v
        )

    def compute_coordinates(self, ridge: Array, effects: Array) -> Array:
        """Return one target's coefficients in the basis of the columns of `Q`."""
        return self.solve(ridge, effects / self.values)

    def compute_loadings(self, X: Array) -> Array:
        """Return the centred rows of `X` times `Q`."""
        products = matmul((X - self.shift) - self.mean, self.directions.mT.conj())
        return products if self.mix is None else matmul(products, self.mix)

    def compute_parameters(self, ridges: Array) -> tuple[Array, Array, Array]:
        """Return `coef`, the intercept and the increase in `rss` for `ridges`, one per target."""
        x = jax.vmap(self.compute_coordinates, (0, 1), 1)(ridges, self.effects)
        coef = adjoint_matmul(self.directions, x if self.mix is None else matmul(self.mix, x))
        origin = self.compute_loadings(jnp.zeros_like(self.shift)[None])
        intercept = (self.shift_y + matmul(origin, x)[0]) + self.mean_y
        return coef, intercept, self.compute_rss_increase(ridges)

    def compute_rss_increase(self, ridges: Array) -> Array:
        """Return the increase over the unpenalised `rss`, (k,), for `ridges`, (k,)."""
        x = jax.vmap(self.compute_coordinates, (0, 1), 1)(ridges, self.effects)
        return abs2(
            self.compute_relative_ridge(ridges[:, None]).T
            * x
            * (self.within_rank * self.values)[:, None]
        ).sum(0)

    def scale_by(self, factors: Array | None) -> Spectrum:
        """Return a copy that multiplies each column's coefficient by its entry of `factors`."""
        return self if factors is None else self._replace(directions=self.directions * factors)


def normalise_targets(problem: Problem) -> tuple[Problem, Array]:
    """Return `(scaled_problem, scale_y)`: targets near one have comparable squared errors."""
    shifted_y = weight_rows(problem.weights, problem.y - problem.select_shifts()[1])
    scale_y = compute_unit_scale(jnp.abs(lax.stop_gradient(shifted_y)).max(0))
    return dataclasses.replace(problem, y=problem.y * scale_y), scale_y


def evaluate_spectrum(ridges: Array, s: Any, rss: Array, scale_y: Array, status: Array) -> Solution:
    """Solve for `ridges`, (k,), from the spectrum `s` and unpenalised `rss` of `y * scale_y`."""
    coef, intercept, rss_increase = s.compute_parameters(ridges)
    tss = rss + abs2(s.effects * s.within_rank[:, None]).sum(0)
    estimates = Estimates.from_scaled(coef, intercept, rss + rss_increase, tss, scale_y)
    rank = jnp.where(jnp.all(ridges > 0), len(coef), s.rank)
    overflows = ~(jnp.isfinite(estimates.coef) & jnp.isfinite(estimates.intercept)).all()
    solution = Solution(estimates, rank, jnp.maximum(status, to_status(~overflows)), jnp.int32(0))
    effects = lax.stop_gradient(jnp.abs(coef) * s.column_norms[:, None])
    solution = solution.flag_underflow(effects, lax.stop_gradient(tss), coef.dtype)
    return solution.invalidate_where(status == Status.INVALID_INPUT.value)


def combine_status(valid: Array, accurate: Array) -> Array:
    status = jnp.where(accurate, Status.OK.value, Status.INACCURATE.value)
    return jnp.where(valid, status, Status.INVALID_INPUT.value).astype(jnp.int32)


def invert_if_nonzero(a: Array) -> Array:
    """Return `1 / a`, or zero where `a` is too small to divide a non-zero value by."""
    usable = a > jnp.finfo(a.dtype).tiny ** 0.5
    return jnp.where(usable, 1 / jnp.where(usable, a, 1), 0)


@jax.custom_jvp
def solve_coupled(diagonal: Array, coupling: Array, v: Array) -> Array:
    """Solve `(diag(diagonal) + coupling) x = v`, where `coupling` is zero."""
    return v * invert_if_nonzero(diagonal)


@functools.partial(solve_coupled.defjvp, symbolic_zeros=True)
@standard_promotion()
def _solve_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    diagonal, coupling, _ = primals
    x, inverse = solve_coupled(*primals), invert_if_nonzero(lax.stop_gradient(diagonal))

    def apply_matrix(matrix: Array, v: Array) -> Array:
        return einsum("ij,...j->...i", matrix, v)

    def apply_inverse(_: object, v: Array) -> Array:
        return v * inverse

    partials = (lambda d: -d * x, lambda d: -apply_matrix(d, x), lambda d: d)
    tangent_terms = [
        f(d) for f, d in zip(partials, tangents, strict=True) if not isinstance(d, SymbolicZero)
    ]
    return x, lax.custom_linear_solve(
        lambda v: diagonal * v + apply_matrix(coupling, v),
        sum(tangent_terms[1:], tangent_terms[0]),
        apply_inverse,
        apply_inverse,
    )
