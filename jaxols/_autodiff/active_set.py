"""The derivative of a fit with a lasso or bounds: that of a plain fit to its free columns."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._model.penalty import Penalty
from .rules import LinearMap, differentiate_root


def differentiate_free_coef(
    slope: LinearMap,
    inverses: Any,
    penalty: Penalty,
    coef: Array,
    scale: Array,
    scale_y: Array,
    extra: int = 0,
) -> Array:
    """Return `coef * scale_y / scale`, differentiated as the minimum over the free coefficients.

    Args:
        slope: Half the gradient of the squared error in those scaled coefficients, and in `extra`
            further unknowns. Those are zero, and their columns are orthonormal to all others.
        inverses: An `ActiveSetInverse` for each target, along a leading axis.
    """
    (ridge, lasso, lower, upper), p = penalty.to_matrices(), len(coef)
    is_free, ratio = inverses.free.T, scale_y / scale
    fixed = jnp.where(inverses.at_upper.T, upper, jnp.where(coef == lower, lower, coef)) * ratio
    lasso_gradient = lasso * scale * scale_y * jnp.sign(coef) / 2

    def fill_fixed_coef(x: Array) -> Array:
        return jnp.concatenate([jnp.where(is_free, x[:p], fixed), x[p:]])

    def compute_free_gradient(x: Array) -> Array:
        z = fill_fixed_coef(x)
        gradient = slope(z)
        coef_gradient = gradient[:p] + ridge * scale * scale * z[:p] + lasso_gradient
        return jnp.concatenate([jnp.where(is_free, coef_gradient, 0), gradient[p:]])

    def apply_inverse(v: Array) -> Array:
        solved = jax.vmap(lambda inverse, v: inverse.solve(v), (0, 1), 1)(inverses, v[:p])
        return jnp.concatenate([solved, v[p:]])

    return fill_fixed_coef(
        differentiate_root(
            compute_free_gradient, jnp.pad(coef * ratio, ((0, extra), (0, 0))), apply_inverse
        )
    )
