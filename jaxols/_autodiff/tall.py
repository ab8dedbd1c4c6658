"""The optimality equations of a fit with at least as many rows as unknowns.

The columns are centred on constants, the solver's means, and the intercept is one more unknown.
So reverse mode sums nothing over the rows, and builds the gradient in `X` from outer products.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays import compute_unit_scale, divide, mask_rows
from .._execution import control
from .._execution.batches import any_in_batch, unbatch_if_shared
from .._execution.xla_hints import isolate_reduction
from .._linalg.skinny import multiply_adjoint_rows, multiply_rows
from .._model.penalty import Penalty
from .._model.problem import Problem, compute_weighted_mean, sum_weighted_squares
from .._model.solution import Estimates, Inverse
from .._ops.blocks import compute_sqrt_weights
from .active_set import differentiate_free_coef
from .rules import build_saddle_inverse, differentiate_root, differentiate_root_pair


class _Operator:
    """`A`: the centred, scaled and weighted columns, and then a constant column of unit norm."""

    def __init__(self, problem: Problem, inverse: Inverse, scale: Array, centre: tuple) -> None:
        self.inverse, self.scale = inverse, scale[:, None]
        self.rows = problem.shift_columns(*centre)
        self.sqrt_weights = compute_sqrt_weights(problem.weights, self.rows)[:, None]
        total_weight = len(self.rows) * 1.0 if problem.weights is None else problem.weights.sum()
        self.unit = divide(problem.intercept, jnp.sqrt(lax.stop_gradient(total_weight)))
        self.penalty = problem.penalty[:, None] * self.scale * self.scale

    def multiply_rows(self, z: Array) -> Array:
        return self.sqrt_weights * (
            multiply_rows(self.rows, z[:-1] * self.scale) + z[-1] * self.unit
        )

    def compute_gradient(self, z: Array, target: Array | float = 0.0) -> Array:
        """Return half the gradient of the penalised squared error. Without `target`, `G z`."""
        v = self.sqrt_weights * (self.multiply_rows(z) - target)
        coef_gradient = multiply_adjoint_rows(self.rows, v) * self.scale + self.penalty * z[:-1]
        return _append_intercept(coef_gradient, v.sum(0) * self.unit)

    def apply_gram(self, x: Array) -> Array:
        """Apply the block of `G` that the solver inverts, orthogonal to the constant column."""
        return self.compute_gradient(_append_intercept(x))[:-1]


def _append_intercept(x: Array, level: Array | None = None) -> Array:
    return jnp.concatenate([x, jnp.zeros_like(x[:1]) if level is None else level[None]])


def _differentiate_unique(
    design: _Operator, frozen: _Operator, target: Array, primal: Array
) -> Array:
    """Return `primal` and a zero intercept, differentiated as the unique zero of the gradient."""

    def apply_inverse(v: Array) -> Array:
        return _append_intercept(frozen.inverse.solve(frozen.apply_gram, v[:-1]), v[-1])

    return differentiate_root(
        lambda z: design.compute_gradient(z, target), _append_intercept(primal), apply_inverse
    )


def _differentiate_least_norm(
    design: _Operator, frozen: _Operator, target: Array, primal: Array
) -> Array:
    """Return `primal` and a zero intercept, differentiated as the gradient's least-norm zero."""

    def apply_metric(x: Array) -> Array:
        return frozen.inverse.metric[:, None] * x

    def evaluate_saddle(z: Array, u: Array) -> tuple[Array, Array]:
        return _append_intercept(apply_metric(z[:-1])) + design.compute_gradient(
            u
        ), design.compute_gradient(z, target)

    def apply_inverse(rhs: tuple[Array, Array]) -> tuple[Array, Array]:
        f, c = rhs
        x, u = build_saddle_inverse(frozen.inverse, frozen.apply_gram, apply_metric)(
            (f[:-1], c[:-1])
        )
        return _append_intercept(x, c[-1]), _append_intercept(u, f[-1])

    multiplier = -frozen.inverse.solve(frozen.apply_gram, apply_metric(primal))
    return differentiate_root_pair(
        evaluate_saddle, (_append_intercept(primal), _append_intercept(multiplier)), apply_inverse
    )[0]


def compute_tall_estimates(
    problem: Problem, inverse: Any, scale: Array, coef: Array, nonsmooth: Penalty | None = None
) -> Estimates:
    """Recompute the estimates from `coef` (p, k) differentiably. `scale` replaces `inverse.scale`.

    If `nonsmooth` is given, `inverse` has one entry for each target.
    """
    weights, centre = problem.weights, (inverse.shift, inverse.mean_offset)
    centre = centre if nonsmooth is None else (centre[0][0], centre[1][0])
    centre = unbatch_if_shared(lax.stop_gradient(problem.rows[::2]), centre)
    design = _Operator(problem, inverse, scale, centre)
    scale_y = compute_unit_scale(jnp.abs(coef / design.scale).max(0))
    shift_y = problem.select_shifts()[1]

    def scale_targets(y: Array) -> Array:
        return isolate_reduction(mask_rows(weights, y - shift_y) * scale_y)

    mean_y = (
        isolate_reduction(compute_weighted_mean(weights, scale_targets(problem.y)))
        * problem.intercept
    )
    offset_y = lax.stop_gradient(mean_y)

    # Without the checkpoint, the branch that is not taken would fill its residuals with zeros.
    def bind_rule(rule: Callable) -> Callable[[Problem], Array]:
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def compute_optimum(problem: Problem) -> Array:
            design, frozen = (
                _Operator(a, inverse, scale, centre) for a in (problem, lax.stop_gradient(problem))
            )
            target = design.sqrt_weights * (scale_targets(problem.y) - offset_y)
            return rule(design, frozen, target, coef * scale_y / design.scale)

        return compute_optimum

    if nonsmooth is None:
        z = control.cond(
            any_in_batch((inverse.metric != 0).any()),
            bind_rule(_differentiate_least_norm),
            bind_rule(_differentiate_unique),
            problem,
        )
    else:
        slope = functools.partial(
            design.compute_gradient,
            target=design.sqrt_weights * (scale_targets(problem.y) - offset_y),
        )
        z = differentiate_free_coef(slope, inverse, nonsmooth, coef, design.scale, scale_y, extra=1)
    scaled_coef = z[:-1] * design.scale
    means = (centre[0] + centre[1])[:, None]
    intercept = offset_y + z[-1] * design.unit - (means * scaled_coef).sum(0)
    y = scale_targets(problem.y)
    # Centre again: the intercept's rounding error would dominate a heavily weighted row's residual.
    residual = y - multiply_rows(design.rows, scaled_coef)
    rss = sum_weighted_squares(
        residual - compute_weighted_mean(weights, residual) * problem.intercept, weights
    )
    return Estimates.from_scaled(
        scaled_coef,
        intercept + shift_y * scale_y,
        rss,
        sum_weighted_squares(y - mean_y, weights),
        scale_y,
    )
