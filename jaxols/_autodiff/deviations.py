"""The columns' standard deviations, which `standardize` scales a penalty by, with derivatives."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .._arrays import abs2, divide, get_real_dtype, is_double, sqrt
from .._execution.batches import run_in_float64
from .._model.design import Design, compute_column_scales
from .._model.problem import Problem, compute_weighted_mean
from .._model.summary import compute_column_noise, compute_standard_deviations
from .rules import attach_tangents, define_derivative


def _drop_targets(problem: Problem) -> Problem:
    """Return `problem` with a zero `y`, no ridge and an intercept, so that columns are centred."""
    y = jnp.zeros((problem.row_count, 1), problem.dtype)
    return dataclasses.replace(problem, y=y, ridge=None, intercept=True)


@run_in_float64
def _measure_deviations(problem: Problem) -> tuple[Array, Array]:
    """Return the standard deviations (p,), and a mask of the columns that are not constant."""
    units = compute_column_scales(problem) if is_double(problem.dtype) else None
    design = Design.from_problem(problem, units)
    sums, squares = design.sum_columns()
    weight, totals = sums.gram[0, 0].real, sums.gram[0, 1:]
    offset = divide(totals, weight)
    spread = squares - weight * abs2(offset)
    noise = compute_column_noise(problem.dtype, squares, weight * abs2(design.shift_x + offset))
    deviations = compute_standard_deviations(spread, noise, weight, units.x if units else 1)
    return deviations.astype(get_real_dtype(problem.dtype)), spread > noise


def _compute_differentiable_deviations(problem: Problem) -> Array:
    problem = _drop_targets(problem)
    primal, varies = _measure_deviations(lax.stop_gradient(problem))
    x = problem.shift_columns(problem.select_shifts()[0]) / primal
    variances = compute_weighted_mean(
        problem.weights, abs2(x - compute_weighted_mean(problem.weights, x))
    )
    return attach_tangents(primal, jnp.where(varies, primal * sqrt(variances), 1))


compute_deviations: Callable[[Problem], Array] = define_derivative(
    lambda a: _measure_deviations(_drop_targets(a))[0], _compute_differentiable_deviations
)
