"""Step sizes for gradient descent, from the largest eigenvalue of the Gram operator."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays import compute_unit_scale, divide
from ..._execution import control
from ..._linalg.small import sum_first_axis, vectorize_trailing_batch
from ..._model.problem import Problem
from .system import GramOperator, StandardisedSystem, dot_columns

# Numbers of power iterations, with the accuracy that they give for the largest eigenvalue.
COARSE_ITERATION_COUNT = 20  # Well within a factor of two.
FINE_ITERATION_COUNT = 200  # Within a few parts in a thousand.
_MAX_GERSHGORIN_COLUMNS = 16  # Up to this column count, Gershgorin's bound is tight enough.


def draw_random_point(like: Array) -> Array:
    """Return a standard normal column (p, 1). The seed is constant, so a fit is reproducible."""
    return jnp.asarray(np.random.default_rng(1).standard_normal((len(like), 1)), like.dtype)


def estimate_largest_eigenvalue(operator: GramOperator, v: Array, iterations: int) -> Array:
    """Estimate the largest eigenvalue of `operator` from below, by power iteration from `v`.

    See Golub and Van Loan, "Matrix computations", section 8.2.
    """

    def apply_operator(_: int, v: Array) -> Array:
        v = operator(v)
        return v * compute_unit_scale(jnp.abs(v).max(0))

    v = jnp.broadcast_to(v, jax.eval_shape(operator, v).shape)
    v = control.fori_loop(0, iterations, apply_operator, v)
    return divide(dot_columns(v, operator(v)), dot_columns(v, v))[0]


def compute_safe_step(problem: Problem, system: StandardisedSystem) -> Array:
    """Return a step size near the reciprocal of the largest eigenvalue of `G`."""
    if system.gram is None or len(system.gram) > _MAX_GERSHGORIN_COLUMNS:
        return divide(1, _estimate_gram_norm(problem, system, COARSE_ITERATION_COUNT))
    # No eigenvalue exceeds the largest row sum, and momentum allows steps up to 4/3 of its inverse.
    return vectorize_trailing_batch(
        lambda gram: divide(1.25, sum_first_axis(jnp.abs(gram)).max(0))
    )(system.gram)


def compute_stable_step(problem: Problem, system: StandardisedSystem) -> Array:
    """Return 2 over the Hessian's largest eigenvalue, for a `system` with a shared scale."""
    scale = system.x.scale[0]
    return scale / _estimate_gram_norm(problem, system, FINE_ITERATION_COUNT) * scale


def _estimate_gram_norm(problem: Problem, system: StandardisedSystem, iterations: int) -> Array:
    run_power_iteration = functools.partial(estimate_largest_eigenvalue, iterations=iterations)
    return system.call_with_gram(problem, run_power_iteration, draw_random_point(system.rhs))
