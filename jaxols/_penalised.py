"""Solver selection for fits with a lasso, bounds, standardisation or a ridge for each target."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, tree

from . import _autodiff
from ._arrays import standard_promotion
from ._execution.batches import map_in_batches
from ._execution.jit_cache import cached_jit
from ._execution.sharding import run_on_mesh
from ._model.inputs import Data
from ._model.penalty import Penalty
from ._model.problem import Problem
from ._model.result import Fit, to_fit
from ._model.solution import Solution, Solver
from ._solvers import active_set, spectral
from ._solvers.direct import QR, SVD, NormalEquations


@cached_jit(static_argnums=3)
@standard_promotion()
def fit_penalised(data: Data, penalty: Penalty, solver: Solver, intercept: bool) -> Fit:
    if penalty.is_nonsmooth and not isinstance(solver, NormalEquations | QR | SVD):
        raise ValueError(
            f"solver is {type(solver).__name__}, which takes no lasso or bounds. Leave solver out: "
            "the default finds them exactly."
        )

    def solve_on_mesh(devices: int, data: Data, penalty: Penalty, solver: Solver) -> Fit:
        problem = data.to_problem(intercept, devices, narrow=True)
        solution = _solve_penalised(problem, penalty.cast(problem.dtype), solver)
        return to_fit(solution.clear_r2_where(problem.is_empty), data)

    return run_on_mesh(solve_on_mesh, data, penalty, solver)


def _solve_penalised(problem: Problem, penalty: Penalty, solver: Solver) -> Solution:
    max_rank, is_normal_equations = min(problem.shape), isinstance(solver, NormalEquations)
    if is_normal_equations and spectral.prefers_decomposition(penalty, max_rank):
        return spectral.fit_each_target(problem.cast(), penalty.ridge[0], penalty.standardize)

    def solve_with_penalty(penalty: Penalty) -> Solution:
        if penalty.is_nonsmooth:
            return active_set.solve_active_set(problem, penalty, getattr(solver, "rtol", None))
        if not penalty.has_ridge_per_target:
            return _autodiff.solve_differentiably(
                dataclasses.replace(problem, ridge=penalty.ridge), solver
            )

        def solve_target(inputs: tuple[Array, Array]) -> Solution:
            y, ridge = (inputs[0][:, None], Penalty(inputs[1]).squeeze_target_axis().ridge)
            return _autodiff.solve_differentiably(
                dataclasses.replace(problem, y=y, ridge=ridge), solver
            )

        # Each batch reads the rows, so use larger batches than the cache size alone suggests.
        element_size = (max_rank**2 + problem.is_wide * problem.size // 4) // 16 + 1
        return map_in_batches(
            solve_target, (problem.y.T, penalty.ridge.T), element_size
        ).concatenate_targets()

    return solve_standardised(solve_with_penalty, problem, penalty)


def solve_standardised(
    solve: Callable[[Penalty], Solution], problem: Problem, penalty: Penalty
) -> Solution:
    """Call `solve` with `penalty` in the user's units. Over- or underflow gives `INACCURATE`."""
    if not penalty.standardize:
        return solve(penalty)
    scaled = penalty.to_user_units(_autodiff.compute_deviations(problem))
    finfo = jnp.finfo(problem.dtype)

    def is_out_of_range(original: Array, converted: Array) -> Array:
        return (
            (original > 0)
            & (original < jnp.inf)
            & ~((converted >= finfo.tiny) & (converted <= finfo.max))
        ).any()

    ridge_out_of_range, lasso_out_of_range = map(
        is_out_of_range, penalty.to_matrices()[:2], scaled.to_matrices()[:2], strict=True
    )
    in_range = ~(ridge_out_of_range | lasso_out_of_range)
    # A penalty that overflowed would be reported as invalid input.
    capped = tree.map(
        lambda a: jnp.where(in_range, a, jnp.minimum(a, finfo.max)), (scaled.ridge, scaled.lasso)
    )
    solution = solve(Penalty(capped[0], capped[1], scaled.lower, scaled.upper))
    return solution.flag_inaccurate(~in_range)
