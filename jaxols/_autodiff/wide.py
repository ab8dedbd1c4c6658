"""The optimality equations of a fit with more unknowns than rows, in its dual."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays import compute_unit_scale, divide, einsum, get_real_dtype, mask_rows
from .._execution import control
from .._execution.batches import any_in_batch
from .._execution.tuning import dispatch_by_platform
from .._linalg.skinny import multiply_adjoint_rows, multiply_rows
from .._model.dual import DualPenalty
from .._model.problem import Problem, sum_weighted_squares
from .._model.solution import Estimates, Inverse
from .._ops.blocks import compute_sqrt_weights
from .rules import (
    LinearMap,
    attach_tangents,
    build_saddle_inverse,
    differentiate_root,
    differentiate_root_pair,
)


def compute_wide_estimates(
    problem: Problem, inverse: Inverse, scale: Array, coef: Array
) -> Estimates:
    """Recompute the estimates from `coef` differentiably. `scale` replaces `inverse.scale`."""
    return _ScaledProblem(problem, inverse, scale).compute_estimates(coef)


def _differentiate_coef(
    problem: Problem, inverse: Any, scale: Array, coef: Array, target: Array
) -> Array:
    """Attach derivatives to the scaled `coef`, by the cheaper rule if every dual is regular."""

    def bind_rule(rule: Callable) -> Callable[[Problem, Array], Array]:
        return lambda problem, target: rule(_ScaledProblem(problem, inverse, scale), coef, target)

    if not hasattr(inverse, "null_basis") or (problem.ridge is not None and problem.ridge.ndim):
        return bind_rule(_ScaledProblem.differentiate_saddle)(problem, target)
    # Where a branch synchronises the host, `is_singular` is a constant, and XLA removes the branch.
    is_singular = dispatch_by_platform(
        lambda tuning: tuning.branch_syncs_host,
        lambda syncs_host: (
            jnp.array(True) if syncs_host else any_in_batch(inverse.null_basis.any())
        ),
    )
    # Without the checkpoints, the branch that is not taken would fill its residuals with zeros.
    rules = _ScaledProblem.differentiate_saddle, _ScaledProblem.differentiate_regular
    saddle, regular = (jax.checkpoint(bind_rule(rule), prevent_cse=False) for rule in rules)
    return control.cond(is_singular, saddle, regular, problem, target)


class _ScaledProblem:
    """The problem in the solver's shifted and scaled coordinates, in differentiable operations."""

    def __init__(self, problem: Problem, inverse: Inverse, scale: Array) -> None:
        self.problem, self.inverse = problem, inverse
        self.scale = scale[..., None]
        self.shift, self.shift_y = problem.select_shifts()
        self.rows = problem.shift_columns(self.shift)
        self.sqrt_weights = compute_sqrt_weights(problem.weights, self.rows)[:, None]
        weights = self.sqrt_weights[:, 0] ** 2
        self.normalised_weights = weights * divide(problem.intercept, weights.sum())

    def multiply(self, coef: Array) -> Array:
        return multiply_rows(self.rows, coef * self.scale)

    def compute_mean(self, v: Array) -> Array:
        return einsum("nk,n->k", v, self.normalised_weights)

    def multiply_rows(self, coef: Array) -> Array:
        """Return `A coef`, where `A` is the centred, weighted, scaled design."""
        fitted = self.multiply(coef)
        return self.sqrt_weights * (fitted - self.compute_mean(fitted))

    def apply_adjoint(self, v: Array) -> Array:
        """Return `A^H v`."""
        return multiply_adjoint_rows(self.rows, self._weight_and_centre(v)) * self.scale

    def _weight_and_centre(self, v: Array) -> Array:
        """Return `root * v`, adjusted to sum to zero over the rows if there is an intercept."""
        v = self.sqrt_weights * v
        return v - self.normalised_weights[:, None] * einsum(
            "nk,n->k", v, jnp.ones_like(self.normalised_weights)
        )

    def compute_estimates(self, coef: Array) -> Estimates:
        scale_y = compute_unit_scale(jnp.abs(coef / self.scale).max(0))
        y = mask_rows(self.problem.weights, self.problem.y - self.shift_y) * scale_y
        target = self.sqrt_weights * (y - self.compute_mean(y))
        primal = coef * scale_y / self.scale
        coef = _differentiate_coef(self.problem, self.inverse, self.scale[..., 0], primal, target)
        rss = sum_weighted_squares(target - self.multiply_rows(coef), None)
        tss = sum_weighted_squares(target, None)
        mean_residual, coef = self.compute_mean(y - self.multiply(coef)), coef * self.scale
        intercept = self.shift_y * scale_y + mean_residual - (self.shift[:, None] * coef).sum(0)
        return Estimates.from_scaled(coef, intercept, rss, tss, scale_y)

    def _build_dual_operators(self) -> tuple[LinearMap, LinearMap, Callable[[Array, Array], Array]]:
        """Return `G`, `H` and the map to coefficients, as `DualPenalty` defines them."""
        g, h, rho = DualPenalty.from_ridge(self.problem.ridge, get_real_dtype(self.rows.dtype))

        def map_u_to_coef(u: Array) -> Array:
            return g[..., None] * self.apply_adjoint(u)

        def map_r_to_coef(r: Array) -> Array:
            return h[:, None] / self.scale / self.scale * self.apply_adjoint(r)  # type: ignore[index]

        def apply_gram(u: Array) -> Array:
            # The solver inverts G on centred vectors only, so the penalty is centred too.
            centred = divide(self._weight_and_centre(u), self.sqrt_weights)
            return self.multiply_rows(map_u_to_coef(u)) + rho * self.scale * self.scale * centred

        return (
            apply_gram,
            lambda r: r if h is None else r + self.multiply_rows(map_r_to_coef(r)),
            lambda r, u: map_u_to_coef(u) if h is None else map_u_to_coef(u) + map_r_to_coef(r),
        )

    def differentiate_regular(self, coef: Array, target: Array) -> Array:
        """Differentiate `G u = target`. If `G` is regular on the centred rows, `r` is zero."""
        apply_gram, _, compute_coef = self._build_dual_operators()
        invert = functools.partial(self.inverse.solve, apply_gram)
        u = differentiate_root(
            lambda u: apply_gram(u) - target, invert(lax.stop_gradient(target)), invert
        )
        return attach_tangents(coef, compute_coef(u, u))

    def differentiate_saddle(self, coef: Array, target: Array) -> Array:
        """Differentiate `H r + G u = target` and `G r = 0`, for `G` of any rank."""
        apply_gram, apply_metric, compute_coef = self._build_dual_operators()
        frozen = _ScaledProblem(lax.stop_gradient(self.problem), self.inverse, self.scale[..., 0])
        invert = build_saddle_inverse(self.inverse, *frozen._build_dual_operators()[:2])
        primal = invert((lax.stop_gradient(target), jnp.zeros_like(target)))

        def evaluate_equations(r: Array, u: Array) -> tuple[Array, Array]:
            constraint, ridge = apply_gram(r), self.problem.ridge
            if ridge is not None and ridge.ndim:
                # This is zero, but carries the derivative in the ridge of an unpenalised column.
                zero_ridge = jnp.where(ridge == 0, ridge, 0)[:, None] * self.scale * self.scale
                constraint -= self.multiply_rows(zero_ridge * self.apply_adjoint(u))
            return apply_metric(r) + apply_gram(u) - target, constraint

        r, u = differentiate_root_pair(evaluate_equations, primal, invert)
        return attach_tangents(coef, compute_coef(r, u))
