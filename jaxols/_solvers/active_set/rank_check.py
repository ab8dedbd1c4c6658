"""Distinguishes a true linear dependence of columns from one that a few outlying rows cause."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays import divide
from ..._execution.batches import compute_if_any
from ..._linalg.small import multiply_small
from .nonsmooth_penalty import NonsmoothPenalty
from .pivoting import PIVOT_TOLERANCE, RoundingErrors, Tableau


def is_rank_underestimated(
    tableau: Tableau,
    point: Array,
    gradient: Array,
    nonsmooth: NonsmoothPenalty,
    noise: RoundingErrors,
    is_dependence_spurious: Callable[[Array, Array], Array],
) -> Array:
    """Return whether outliers made a search treat a fixed column as dependent on the free ones.

    Args:
        gradient: (m,): the gradient of the fixed unknowns at the search's final `point`.
        is_dependence_spurious: As in `DataAccess`.
    """
    matrix, pivots, free, _ = tableau
    data_noise, norm_squared = map(tableau.measure_terms, (noise.columns, noise.squares))
    rounding = jnp.where(noise.is_from_root, PIVOT_TOLERANCE, noise.rounding)
    tolerance = data_noise + jnp.where(noise.is_from_root, rounding**2, rounding) * norm_squared
    # A gain that is negative beyond its rounding error shows that a column is correctly fixed.
    may_gain = (
        nonsmooth.compute_gains(point, gradient)[0]
        + rounding * jnp.sqrt(norm_squared) * noise.terms
        > 0
    )
    is_dependent = ~free & (pivots <= tolerance) & (noise.squares > 0) & may_gain

    def check_dependences() -> Array:
        null_basis = (jnp.eye(len(free)) - free[:, None] * matrix) * is_dependent
        # Irrational weights, so that no dependences cancel.
        weights = jnp.sqrt(np.arange(len(free)) + 2.0) * divide(1, jnp.sqrt(noise.squares))
        return is_dependence_spurious(
            multiply_small(null_basis, weights[:, None])[:, 0], null_basis
        )

    return compute_if_any(is_dependent.any(), check_dependences, np.False_)
