"""Ridge fits for many penalties from one decomposition."""

import jax.numpy as jnp
from jax import Array, lax

from ..._autodiff import compute_deviations
from ..._model import penalty
from ..._model.problem import Problem
from ..._model.solution import Solution, get_default_rtol
from .decompose import RidgeRange
from .leave_one_out import analyse_problem
from .spectrum import combine_status, evaluate_spectrum, normalise_targets

# Above this many unknowns, one decomposition is faster than one factorisation per target.
_MAX_UNKNOWNS_TO_FACTORISE = 32


def prefers_decomposition(penalty_spec: penalty.Penalty, unknown_count: int) -> bool:
    """Return whether `penalty_spec` is one ridge per target and a decomposition is faster."""
    is_scalar_per_target = penalty_spec.has_ridge_per_target and len(penalty_spec.ridge) == 1
    return (
        is_scalar_per_target
        and not penalty_spec.is_nonsmooth
        and unknown_count > _MAX_UNKNOWNS_TO_FACTORISE
    )


def find_min_ridge(ridges: Array) -> Array:
    """Return the minimum of `ridges`, or zero if any is invalid."""
    return jnp.nan_to_num(penalty.replace_invalid_with_nan(lax.stop_gradient(ridges)).min())


def build_ridge_range(problem: Problem, ridges: Array, standardize: bool) -> RidgeRange:
    return RidgeRange(find_min_ridge(ridges), compute_deviations(problem) if standardize else None)


def fit_each_target(problem: Problem, ridges: Array, standardize: bool) -> Solution:
    """Fit each of the k targets with its entry of `ridges`, (k,)."""
    problem, scale_y = normalise_targets(problem)
    rtol = jnp.asarray(get_default_rtol(problem.dtype), ridges.dtype)
    ridge_range = build_ridge_range(problem, ridges, standardize)._replace(rtol=rtol)
    spectrum, rss, _, valid, accurate = analyse_problem(problem, None, ridge_range)
    status = combine_status(
        valid & penalty.is_valid_penalty(ridges), accurate & jnp.isfinite(rss).all()
    )
    return evaluate_spectrum(ridges, spectrum, rss, scale_y, status)
