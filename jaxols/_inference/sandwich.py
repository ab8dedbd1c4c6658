"""The sandwich covariance of a fit: the uncertainty of any linear function of the parameters."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .. import _autodiff
from .._arrays import (
    UNIT_ROUNDOFF,
    compute_unit_scale,
    divide,
    double_precision,
    einsum,
    get_epsilon,
    matmul,
    norm,
    round_to_dtype,
    sqrt,
    to_precision,
)
from .._execution.batches import compute_if_any
from .._exported import exported_as
from .._model.design import Design
from .._model.problem import Problem
from .._model.solution import Solution, SolveOptions
from .._model.summary import compute_column_noise
from .._model.whitening import Whitened
from .._ops.blocks import Block
from .._solvers.direct import tall
from .._solvers.direct.result import round_result
from .covariance import Covariance, Meat, Scores
from .whitened import whiten_from_factor, whiten_from_rows


@exported_as("jaxols.Sandwich")
class Sandwich(NamedTuple):
    """The parameters' covariance, factored because the product cancels if columns have offsets.

    A row `(c, x)` represents the function `c * intercept + x @ coef`. Batch axes come first.
    """

    shift: Array
    basis: Array  # (p + 1, p + 1): whitens `[c, x - c * shift]`.
    origin: Array  # (p + 1,): the intercept in `basis`, stored because recomputing it can cancel.
    # (p + 1, p): the null space, whitened as if its singular values were the columns' rounding
    # error.
    null: Array
    effects: Array  # (k, p): the slopes in the whitened basis, divided by `sigma` if non-zero.
    sigma: Array  # (k,)
    inflation: Array  # The largest factor by which collinearity inflates a variance.
    meat: Meat

    def compute_loadings(self, c: Array, x: Array) -> tuple[Array, Array]:
        """Return the rows `(c, x)` in the whitened basis, and whether each is identified."""
        x = x - c * self.shift[..., None, :]
        loadings, null_loadings = (
            matmul(x, a[..., 1:, :]) + c * a[..., :1, :] for a in (self.basis, self.null)
        )
        return loadings, _is_identified(loadings, null_loadings)

    def compute_parameters(self, intercept: bool, count: int) -> tuple[Array, Array]:
        """Return the result of `compute_loadings` for the `count` parameters themselves."""
        origin = self.origin[..., None, :]
        null_loadings = self.null[..., :1, :] - matmul(
            self.shift[..., None, :], self.null[..., 1:, :]
        )
        loadings, null_loadings = (
            jnp.concatenate([first, a[..., 1:, :]], -2)[..., 1 - intercept :, :][..., :count, :]
            for first, a in ((origin, self.basis), (null_loadings, self.null))
        )
        return loadings, _is_identified(loadings, null_loadings)

    def compute_stderr(self, loadings: Array, identified: Array) -> Array:
        """Return the standard error of each row of `loadings`, for each target."""
        scale = compute_unit_scale(jnp.abs(loadings).max(-1, keepdims=True))
        loadings, meat = loadings * scale, self.meat.matrix
        variance = (loadings * loadings).sum(-1, keepdims=True)
        sigma = self.sigma[..., None, :]
        is_above_noise: Array | bool = True
        if meat is not None:
            meat_deviations = jnp.sqrt(abs(lax.stop_gradient(meat).diagonal(0, -2, -1)))
            rounding = 4 * get_epsilon(meat.dtype) * matmul(abs(loadings), meat_deviations.mT) ** 2
            if self.meat.noise is not None:
                rounding += variance * self.meat.noise[..., None, :]
            variance = einsum("...mi,...kij,...mj->...mk", loadings, meat, loadings)
            is_above_noise = (variance > rounding) | (sigma == 0) | ~loadings.any(-1, keepdims=True)
        stderr = jnp.where(is_above_noise, sqrt(jnp.maximum(variance, 0)) / scale * sigma, jnp.nan)
        return jnp.where(identified[..., None], stderr, jnp.inf)

    def compute_resolution(self, loadings: Array) -> Array:
        """Return, per row and target, the size below which an exact fit's estimate is noise."""
        explained = norm(self.effects, -1) * jnp.where(self.sigma > 0, self.sigma, 1)
        scale = compute_unit_scale(jnp.abs(loadings).max(-1, keepdims=True))
        norms = norm(loadings * scale, -1)[..., None] / scale
        return 32 * get_epsilon(self.sigma.dtype) * norms * explained[..., None, :]

    def is_exact(self, dof: Array) -> Array:
        """Return, per target, whether the residuals are within the data's rounding error."""
        explained = (self.effects**2).sum(-1) / dof[..., None].astype(self.sigma.dtype)
        return (self.sigma == 0) | (explained * (32 * get_epsilon(self.sigma.dtype)) ** 2 > 1)


def _is_identified(loadings: Array, null_loadings: Array) -> Array:
    """Return whether the null space, scaled to rounding error, adds little to a row's variance."""
    scale = compute_unit_scale(jnp.abs(loadings).max(-1, keepdims=True))
    return ~(((null_loadings * scale) ** 2).max(-1) > 16 * ((loadings * scale) ** 2).sum(-1))


def count_degrees_of_freedom(problem: Problem, rank: Any) -> tuple[Array, Array]:
    """Return the number of rows of non-zero weight, and the residual degrees of freedom."""
    row_count = problem.row_mask.sum(dtype=jnp.int32)
    return row_count, row_count - rank - problem.intercept


def _build_sandwich(
    design: Design, cov: Covariance, solution: Solution, whitened: Whitened, leverage_error: Any = 0
) -> Sandwich:
    """Build the `Sandwich`. `whitened` has 2k targets: `y`, then the residuals of `solution`.

    `leverage_error` is the error of a leverage beyond that caused by rounding the rows.
    """
    coef, rss = solution.estimates.coef, solution.estimates.rss
    k = len(rss)
    correction = whitened.effects[:, k:]
    residual_mean = whitened.rest_y[k:] - (whitened.mean[:, None] * correction).sum(0)
    coef += matmul(whitened.basis, correction)
    if design.differentiable:
        rss = jnp.maximum(whitened.squares[k:] - (correction * correction).sum(0), 0)

    row_count, dof = count_degrees_of_freedom(design.problem, solution.rank)
    sigma = sqrt(divide(rss, dof.astype(rss.dtype)))
    inverse_sigma = 1 / jnp.where(sigma == 0, 1, sigma)
    constant = divide(design.problem.intercept, sqrt(whitened.weight))
    first_row = jnp.concatenate([constant[None], -whitened.mean])
    basis = jnp.concatenate([first_row[None], jnp.pad(whitened.basis, ((0, 0), (1, 0)))])

    def compute_residuals(block: Block) -> Array:
        return (
            block.y - matmul(block.x, coef) - block.sqrt_weights[:, None] * residual_mean
        ) * inverse_sigma

    rounding, inflation = 32 * get_epsilon(basis.dtype), lax.stop_gradient(whitened).inflation.max()
    tolerance = rounding * jnp.sqrt(len(basis) + inflation) + leverage_error
    meat = cov.compute_meat(Scores(design, basis, compute_residuals, row_count, dof, tolerance))
    effects = (whitened.effects[:, :k] * inverse_sigma).T
    if meat.matrix is not None:
        # In units of `sigma`, a target's sum of squares is that of its `effects` plus `dof`.
        squares = lax.stop_gradient((effects * effects).sum(1)) + dof.astype(rss.dtype)
        meat = meat._replace(noise=rounding**2 * squares)
    origin = basis[0] - (design.shift_x[:, None] * basis[1:]).sum(0)
    null = jnp.zeros_like(basis[:, 1:])
    return Sandwich(design.shift_x, basis, origin, null, effects, sigma, inflation, meat)


@double_precision()
def _solve_for_inference(
    problem: Problem, cov: Covariance, invert: bool
) -> tuple[Solution, Any, Sandwich]:
    """Return the fit, its inverse if `invert`, and the `Sandwich`, computed in float64."""
    dtype = problem.dtype
    options = SolveOptions.from_dtype(dtype, invert=invert)

    def solve_batch_element(args: tuple[Problem, Covariance]) -> tuple[Solution, Any, Sandwich]:
        problem, cov = args
        outcome = tall.solve_tall_problem(problem, options)
        solution, inverse = outcome.build_solution(options), outcome.build_inverse()
        equations, factor, final_state = outcome.equations, outcome.factor, outcome.final_state
        # The result stores this shift, so it must be representable in `dtype`.
        shift = round_to_dtype(dtype, inverse.shift + inverse.mean_offset)
        design = dataclasses.replace(Design.from_problem(problem), shift_x=shift)
        basis, null = (inverse.scale[:, None] * a for a in (inverse.whitener, inverse.null_basis))
        needs_rewhitening = ~factor.bounds.is_resolved(options._replace(invert=True))
        whitened = compute_if_any(
            needs_rewhitening,
            lambda: whiten_from_rows(design, basis, solution.estimates.coef),
            whiten_from_factor(design, basis, equations, factor, final_state),
        )
        leverage_error = jnp.where(
            needs_rewhitening, 0, 32 * UNIT_ROUNDOFF * factor.bounds.growth**2
        )
        sandwich = _build_sandwich(design, cov, solution, whitened, leverage_error)

        mean_offset = whitened.rest_x
        noise = compute_column_noise(
            dtype, whitened.squares_x, whitened.weight * (shift + mean_offset) ** 2
        )
        # A column of zeros has no rounding error, so any non-zero value in it is unidentified.
        noise = jnp.where(noise == 0, 1e-30, noise)
        null = divide(null, jnp.sqrt((noise[:, None] * null * null).sum(0)))
        sandwich = sandwich._replace(null=jnp.concatenate([-matmul(mean_offset[None], null), null]))
        return *round_result(solution, inverse, options), to_precision(sandwich, dtype)

    return problem.tile_batches(solve_batch_element)((problem, cov))


def _compute_primal(problem: Problem, cov: Covariance) -> tuple[Solution, Sandwich]:
    solution, _, sandwich = _solve_for_inference(problem, cov, invert=False)
    return solution, sandwich


def _differentiate_sandwich(problem: Problem, cov: Covariance) -> tuple[Solution, Sandwich]:
    solution, inverse, primal = _solve_for_inference(lax.stop_gradient(problem), cov, invert=True)
    design = Design(problem, primal.shift, problem.select_shifts()[1], differentiable=True)
    # Correcting the basis and the coefficients against the rows also differentiates them.
    whitened = whiten_from_rows(design, primal.basis[1:, 1:], solution.estimates.coef)
    differentiable = _build_sandwich(design, cov, solution, whitened)
    basis, origin, effects, sigma, matrix = _autodiff.attach_tangents(
        *((s.basis, s.origin, s.effects, s.sigma, s.meat.matrix) for s in (primal, differentiable))
    )
    meat = primal.meat._replace(matrix=matrix)
    sandwich = primal._replace(basis=basis, origin=origin, effects=effects, sigma=sigma, meat=meat)
    return _autodiff.attach_derivatives(problem, solution, inverse), sandwich


solve_with_sandwich = _autodiff.define_derivative(_compute_primal, _differentiate_sandwich)
