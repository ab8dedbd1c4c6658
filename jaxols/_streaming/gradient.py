"""Derivatives of fits with respect to their summaries, by the rules in `_autodiff/`.

Values use extended precision and are never differentiated. Derivatives use the same summaries,
computed in the data's dtype.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, tree

from .._arrays import matmul
from .._autodiff import (
    attach_tangents,
    build_saddle_inverse,
    differentiate_free_coef,
    differentiate_root_pair,
)
from .._model.penalty import Penalty
from .._model.solution import Estimates, Solution
from .._model.summary import CentredSummary, ColumnScales, move_to_origin, rescale_summary

Solved = tuple[Solution, Any]  # The solution and, if derivatives are needed, the system's inverse.


def attach_summary_derivatives(
    primal: Solved, s: CentredSummary, penalty: Penalty, units: ColumnScales, intercept: bool
) -> Solution:
    """Return the constant `primal` solution with its derivatives in `s` and `penalty`."""
    solution, inverse = primal
    # A batch element without a solution must not propagate NaN to rows that other elements use.
    is_solved = jnp.isfinite(solution.estimates.coef).all()
    coef, inverse, s = tree.map(
        lambda a: jnp.where(is_solved, a, jnp.zeros_like(a)), (solution.estimates.coef, inverse, s)
    )
    if penalty.standardize:
        penalty = penalty.to_user_units(s.compute_deviations(s.xx.dtype, units.x))
    scale = jnp.where(is_solved, inverse.scale[0] if penalty.is_nonsmooth else inverse.scale, 1)
    s = rescale_summary(
        s if intercept else move_to_origin(s), scale / units.x, jnp.ones_like(units.y)
    )
    ridge = (
        0
        if penalty.ridge is None or penalty.is_nonsmooth
        else (penalty.ridge * scale * scale)[:, None]
    )

    def apply_metric(v: Array) -> Array:
        return inverse.metric[:, None] * v

    def apply_gram(v: Array) -> Array:
        return matmul(s.xx, v) + ridge * v

    if penalty.is_nonsmooth:
        coef = differentiate_free_coef(
            lambda z: apply_gram(z) - s.xy, inverse, penalty, coef, scale[:, None], units.y
        )
    else:
        coef = coef * units.y / scale[:, None]
        coef = differentiate_root_pair(
            lambda x, u: (apply_metric(x) + apply_gram(u), apply_gram(x) - s.xy),
            (coef, -inverse.solve(None, apply_metric(coef))),
            build_saddle_inverse(inverse, apply_gram, apply_metric),
        )[0]
    rss = s.yy - (coef.conj() * (2 * s.xy - matmul(s.xx, coef))).real.sum(0)
    scaled_intercept = s.mean_y - (s.mean_x[:, None] * coef).sum(0)
    estimates = Estimates.from_scaled(coef * scale[:, None], scaled_intercept, rss, s.yy, units.y)
    return solution._replace(estimates=attach_tangents(solution.estimates, estimates))
