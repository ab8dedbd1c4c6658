"""Implicit differentiation of the optimum, with one rule for all solvers.

The least-norm solution of a singular system is the `x` of the solution `(x, u)` of

    H x + G u = f,   G x = c,

where `G` is a Gram operator and `H` defines the norm. Differentiating these equations, and not only
`G x = c`, gives the pseudoinverse's null-space terms: Golub and Pereyra (1973), "The
differentiation of pseudo-inverses and nonlinear least squares problems whose variables separate".
The solver supplies `G`'s inverse as a constant, so derivatives of any order cost products with `X`
and no further factorisation.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._arrays import compute_unit_scale, double_precision
from .._model.penalty import Penalty
from .._model.problem import Problem
from .._model.solution import Inverse, Solution, Solver
from . import tall, wide
from .active_set import differentiate_free_coef
from .deviations import compute_deviations
from .rules import attach_tangents, build_saddle_inverse, define_derivative, differentiate_root_pair

__all__ = [
    "attach_derivatives",
    "attach_tangents",
    "build_saddle_inverse",
    "compute_deviations",
    "define_derivative",
    "differentiate_free_coef",
    "differentiate_root_pair",
    "solve_differentiably",
]


def attach_derivatives(
    problem: Problem, solution: Solution, inverse: Any, nonsmooth: Penalty | None = None
) -> Solution:
    """Return `solution`, with derivatives in `problem`. `solution` and `inverse` are constants.

    If `nonsmooth` is given, it includes the ridge, and `inverse` has one entry for each target.
    """
    # With weights near one, no product of a weight and a cotangent overflows or underflows.
    weight_scale: Array | float = 1.0
    if problem.weights is not None:
        weight_scale = compute_unit_scale(jnp.sqrt(problem.weights.max()))
        ridge = None if problem.ridge is None else problem.ridge * weight_scale * weight_scale
        problem = dataclasses.replace(
            problem, weights=problem.weights * weight_scale * weight_scale, ridge=ridge
        )
        nonsmooth = nonsmooth and nonsmooth.scale_by(
            weight_scale * weight_scale, weight_scale * weight_scale
        )
    coef = solution.estimates.coef
    if nonsmooth is None:
        compute = wide.compute_wide_estimates if inverse.dual else tall.compute_tall_estimates
        estimates = compute(problem, inverse, inverse.scale / weight_scale, coef)
    else:
        estimates = tall.compute_tall_estimates(
            problem, inverse, inverse.scale[0] / weight_scale, coef, nonsmooth
        )
    estimates = estimates._replace(
        rss=estimates.rss / weight_scale / weight_scale,
        tss=estimates.tss / weight_scale / weight_scale,
    )
    return solution._replace(estimates=attach_tangents(solution.estimates, estimates))


@double_precision()
def _solve_with_derivatives(
    problem: Problem, solver: Solver, invert: bool
) -> tuple[Solution, Inverse]:
    return solver.solve(problem, invert)


solve_differentiably: Callable[[Problem, Solver], Solution] = define_derivative(
    lambda problem, solver: _solve_with_derivatives(problem, solver, False)[0],
    lambda problem, solver: attach_derivatives(
        problem.cast(), *_solve_with_derivatives(*lax.stop_gradient((problem, solver)), True)
    ),
)
