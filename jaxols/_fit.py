"""The public `fit`: check the inputs, choose a solver, and report the status."""

import dataclasses
from collections.abc import Callable

import jax
from jax.typing import ArrayLike

from . import _autodiff
from ._arrays import standard_promotion
from ._execution.fallbacks import defer_fallbacks, is_eager
from ._execution.jit_cache import cached_jit
from ._execution.sharding import count_target_shards, run_on_mesh
from ._model.alignment import ColumnNames
from ._model.inputs import Data, check_data, check_flag
from ._model.penalty_inputs import NO_PENALTY, Bounds, check_penalty
from ._model.problem import Problem
from ._model.result import Fit, report_status, to_fit
from ._model.solution import Solution, Solver
from ._penalised import fit_penalised
from ._solvers.direct import QR, SVD, NormalEquations

_DEFAULT_SOLVER = NormalEquations()


def fit(
    X: ArrayLike,
    y: ArrayLike,
    *,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    ridge: ArrayLike = NO_PENALTY,
    lasso: ArrayLike = NO_PENALTY,
    bounds: Bounds = None,
    standardize: bool = False,
    solver: Solver = _DEFAULT_SOLVER,
) -> Fit:
    """Minimise `sum(weights * |y - X @ coef - intercept|**2)`, plus any penalties, within bounds.

    Where the minimiser is not unique, `coef` is the one of least Euclidean norm. With a lasso or
    bounds it is instead one whose free columns are independent. Works under `jit`, `vmap` and
    derivatives of any order; there, invalid values give NaN and a status.

    Args:
        X: (n, p), or (n,) for one column. Any shape and any rank.
        y: (n,), or (n, k) for k targets.
        intercept: Whether to fit an intercept. It is never penalised.
        weights: (n,), non-negative or boolean. A row of weight zero is ignored, even if it is NaN.
        ridge: Adds `sum(ridge * |coef|**2)`. Non-negative: a scalar, (p,) for each column, or 2-D
            to broadcast against `coef`, so that (1, k) is one for each target.
        lasso: Adds `sum(lasso * |coef|)`, with the same shapes. For real data.
        bounds: `(lower, upper)` for `coef`, with the same shapes. `None` or infinity means no
            bound, and equal bounds fix a coefficient.
        standardize: Whether the penalties are on the coefficients of columns of unit variance.
            `coef` and `bounds` stay in the units of `X`.
        solver: `NormalEquations()`, `QR()`, `SVD()`, `GradientDescent()`, `ConjugateGradient()`
            or `SGD(...)`. The last three take no lasso or bounds.

    Raises:
        ValueError: For wrong shapes, and on concrete input for NaN, infinity, a negative
            weight or penalty, or a lower bound above its upper bound.

    Example:
        >>> import jaxols
        >>> line = jaxols.fit([0, 1, 2, 3, 4], [1, 3, 2, 5, 4])
        >>> print(f"{line.coef[0]:.2f} x + {line.intercept:.2f}")
        0.80 x + 1.40
        >>> print(jaxols.fit([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], lasso=20).coef)
        [0.]
    """
    data, names = check_data(X, y, weights), ColumnNames.from_tables(X, y)
    penalty = check_penalty(data, names, ridge, lasso, bounds, standardize)
    if isinstance(solver, type) or not hasattr(solver, "solve"):
        raise TypeError(
            f"solver must be an instance, such as jaxols.GradientDescent(), but is {solver!r}."
        )
    intercept = check_flag("intercept", intercept)
    function = fit_data if penalty.is_ridge_only else fit_penalised
    if isinstance(solver, NormalEquations | QR | SVD):
        function = defer_fallbacks(function)
    if not penalty.is_ridge_only:
        result = function(data, penalty, solver, intercept)
    elif _can_pad(data, solver, intercept) and is_eager(data, penalty):
        with jax.transfer_guard_host_to_device("allow"):
            result = function(data.pad_rows()._replace(ridge=penalty.ridge), solver, intercept)
    else:
        result = function(data._replace(ridge=penalty.ridge), solver, intercept)
    report_status(result, data, penalty=penalty)
    return names.attach_to(result)


def _can_pad(data: Data, solver: Solver, intercept: bool) -> bool:
    """Return whether rows of weight zero would leave the method of a fit unchanged."""
    is_tall = len(data.X) - intercept >= data.columns > 0 and data.y.size > 0
    return is_tall and type(solver) is NormalEquations


@cached_jit(128, static_argnums=2)
@standard_promotion()
def fit_data(data: Data, solver: Solver, intercept: bool) -> Fit:
    shard_count = count_target_shards(data.y)

    def solve_on_mesh(devices: int, data: Data, solver: Solver) -> Fit:
        problem = data.to_problem(intercept, devices, narrow=True)
        solution = _solve_target_shards(problem, solver, shard_count)
        return to_fit(solution.clear_r2_where(problem.is_empty), data)

    return run_on_mesh(solve_on_mesh, data, solver)


def _solve_target_shards(problem: Problem, solver: Solver, shard_count: int) -> Solution:
    """Solve the shards of `y` as a batch that shares `X`, so no step mixes two devices' targets."""
    if shard_count == 1:
        return _autodiff.solve_differentiably(problem, solver)
    y = problem.y.reshape(len(problem.y), shard_count, -1)
    solve_shards: Callable = jax.vmap(
        lambda y: _autodiff.solve_differentiably(dataclasses.replace(problem, y=y), solver), 1
    )
    return solve_shards(y).concatenate_targets()
