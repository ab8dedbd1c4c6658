"""`fit_kernel`: a `Fit` of dual coefficients from one kernel matrix."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._arrays import (
    abs2,
    adjoint_matmul,
    double_precision,
    matmul,
    standard_promotion,
    to_float64,
    to_precision,
)
from .._autodiff import attach_tangents, define_derivative
from .._autodiff.rules import differentiate_root
from .._execution.batches import run_in_float64
from .._execution.fallbacks import defer_fallbacks, fall_back_if_any
from .._execution.jit_cache import cached_jit
from .._execution.sharding import run_on_mesh
from .._linalg.small import get_diagonal
from .._model import penalty
from .._model.alignment import ColumnNames
from .._model.conversion import as_real, is_traced
from .._model.inputs import Data, check_flag
from .._model.problem import Problem
from .._model.result import Fit, report_status, to_fit
from .._model.solution import Estimates, Solution
from .._model.status import Status
from .._ops.dense import solve_positive_definite
from .._solvers.spectral.spectrum import combine_status, evaluate_spectrum, normalise_targets
from .inputs import build_kernel_problem, check_kernel, raise_for_kernel, symmetrize_kernel
from .system import (
    MAX_LOSS,
    KernelSystem,
    compute_kernel_spectrum,
    compute_rounding_loads,
    decompose_kernel,
    is_kernel_fit_accurate,
)

# The required ratio of the smallest eigenvalue to the noise, unless the ridge exceeds the noise.
_MIN_NOISE_RATIO = 100


def fit_kernel(
    K: ArrayLike,
    y: ArrayLike,
    *,
    ridge: ArrayLike,
    intercept: bool = True,
    weights: ArrayLike | None = None,
) -> Fit:
    """Minimise `sum(weights * |y - K @ coef - intercept|**2) + ridge * coef @ K @ coef`.

    With `K = X @ X.T` the predictions are those of `fit`. `predict` takes the (m, n) inner products
    of new rows with the training rows. Works under `jit`, `vmap` and derivatives, also in `K`.

    Args:
        K: (n, n), symmetric and positive semidefinite up to rounding.
        y: (n,), or (n, k) for k targets.
        ridge: A non-negative scalar, or (1, k) for each target.
        intercept: Whether to fit an intercept. It is never penalised.
        weights: (n,), as for `fit`. A row of weight zero gets a coefficient of zero.

    Raises:
        ValueError: As `fit` does, and on concrete input for a `K` that is not such a matrix.

    Example:
        >>> import numpy as np, jaxols
        >>> x = np.arange(5.0)
        >>> line = jaxols.fit_kernel(np.outer(x, x), [1, 3, 2, 5, 4], ridge=10)
        >>> print(f"{line.predict(np.outer([10], x))[0]:.2f}")
        6.20
    """
    (data, K), ridges = check_kernel(K, y, weights), as_real("ridge", ridge)
    k = (*data.y.shape[1:], 1)[0]
    if ridges.shape not in ((), (1, 1), (1, k)):
        raise ValueError(
            f"ridge must be a scalar, or have shape (1, {k}) with one for each target, as in "
            f"ridge[None, :], but has shape {ridges.shape}. To try several, use kernel_path."
        )
    data = data._replace(ridge=ridges)
    result = _fit_kernel(data, check_flag("intercept", intercept))
    if not is_traced(result.status) and np.asarray(result.status) == Status.INVALID_INPUT:
        raise_for_kernel(data, "ridge")
    report_status(result, data.drop_rows(), is_kernel=True)
    return ColumnNames.from_tables(K, y).attach_to(result)


@defer_fallbacks
@cached_jit(static_argnums=1)
@standard_promotion()
def _fit_kernel(data: Data, intercept: bool) -> Fit:
    def compute_fit(_: int, data: Data) -> Fit:
        input_problem, ridge = build_kernel_problem(data, intercept), data.to_arrays()[3]
        assert ridge is not None
        input_problem, valid = symmetrize_kernel(input_problem)
        problem, scale_y = normalise_targets(input_problem)
        valid = valid & penalty.is_valid_penalty(ridge)
        if ridge.size != 1:
            spectrum, ridges = compute_kernel_spectrum(problem), jnp.resize(ridge, scale_y.shape)
            status = combine_status(
                valid & jnp.isfinite(spectrum.effects).all(),
                is_kernel_fit_accurate(problem, spectrum, ridges[None]),
            )
            solution = evaluate_spectrum(ridges, spectrum, 0 * scale_y, scale_y, status)
            return to_fit(solution.clear_r2_where(problem.is_empty), data)
        (coef, fitted_intercept, rss, tss), rank, accurate = _solve(problem, ridge.reshape(()))
        status = combine_status(
            valid & jnp.isfinite(tss).all(), accurate & jnp.isfinite(coef / scale_y).all()
        )
        rank = jnp.where(ridge.reshape(()) > 0, problem.row_count, rank)
        solution = Solution(
            Estimates.from_scaled(coef, fitted_intercept, rss, tss, scale_y),
            rank,
            status,
            jnp.int32(0),
        )
        effects = lax.stop_gradient(
            jnp.abs(coef) * get_diagonal(problem.X).max() * problem.weight**0.5
        )
        solution = solution.flag_underflow(effects, tss, coef.dtype).clear_r2_where(
            problem.is_empty
        )
        return to_fit(solution.invalidate_where(status == Status.INVALID_INPUT.value), data)

    return run_on_mesh(compute_fit, data)


def _compute_estimates(
    system: KernelSystem, u: Array, dropped_targets: Array, ridge: Array
) -> tuple:
    """Return `coef`, the intercept, `rss` and `tss` for the dual solution `u`."""
    coef = system.space.project(u) * (system.sqrt_weights * system.unit)[:, None]
    intercept = (system.shift_y - (system.mean[:, None] * coef).sum(0)) + system.mean_y
    residuals = u * (ridge * system.unit) + dropped_targets
    return coef, intercept, abs2(residuals).sum(0), abs2(system.targets).sum(0)


def _solve_in_float64(invert: bool, problem: Problem, ridge: Array) -> tuple:
    """Solve by Cholesky factorisation or, if rounding error dominates that, by eigenvectors.

    Returns `(estimates, rank, accurate)` and the values that the derivative needs, which include
    the inverse matrix if `invert`.
    """
    system = KernelSystem.from_problem(problem, jnp.float64)
    ridge = to_float64(ridge)
    k = problem.target_count
    eye = jnp.eye(problem.row_count, dtype=system.matrix.dtype)
    probe = system.space.project(
        jnp.asarray(np.random.default_rng(0).standard_normal((len(eye), 1)))
    )
    right_sides = jnp.concatenate([system.targets, probe, *[eye] * invert], 1)
    solution = solve_positive_definite(system.matrix + ridge * system.unit * eye, right_sides)["z"]
    # One step of inverse iteration rotates `probe` towards the smallest eigenvector.
    is_above_noise = (
        _MIN_NOISE_RATIO * (system.noise * abs2(solution[:, k])).sum()
        < (probe[:, 0] * solution[:, k]).real.sum()
    )
    is_reliable = jnp.isfinite(solution[:, k]).all() & (
        (ridge * system.unit > system.noise).all() | is_above_noise
    )
    losses = compute_rounding_loads(problem, system.sqrt_weights, system.unit)[:, None] * abs2(
        solution[:, :k]
    )
    is_reliable &= (losses.sum(0) <= MAX_LOSS / 4 * abs2(system.targets).sum(0)).all()

    def solve_by_eigenvectors() -> tuple:
        spectrum, vectors = decompose_kernel(problem)
        solution = matmul(vectors, spectrum.solve(ridge, adjoint_matmul(vectors, right_sides).T).T)
        dropped_targets = matmul(vectors, spectrum.effects * spectrum.find_dropped(ridge)[:, None])
        return (
            solution,
            dropped_targets,
            spectrum.rank,
            is_kernel_fit_accurate(problem, spectrum, ridge[None, None]),
        )

    cholesky_result = solution, 0 * system.targets, system.space.dimension, is_reliable
    solution, dropped_targets, *diagnostics = fall_back_if_any(
        ~is_reliable, solve_by_eigenvectors, cholesky_result
    )
    result = _compute_estimates(system, solution[:, :k], dropped_targets, ridge), *diagnostics
    return result, (solution[:, :k], dropped_targets, solution[:, k + 1 :], system.unit)


@double_precision()
def _solve_and_round(invert: bool, problem: Problem, ridge: Array) -> tuple:
    return to_precision(
        run_in_float64(partial(_solve_in_float64, invert))(problem, ridge), problem.dtype
    )


def _differentiate_solution(problem: Problem, ridge: Array) -> Any:
    primal, (u, dropped_targets, inverse, unit) = _solve_and_round(
        True, *lax.stop_gradient((problem, ridge))
    )
    system = KernelSystem.from_problem(problem)
    # In two precisions, the unit can differ by a factor of two.
    u, inverse = (a * (unit / system.unit) for a in (u, inverse))

    def compute_residual(u: Array) -> Array:
        return matmul(system.matrix, u) + ridge * system.unit * u - system.targets

    u = differentiate_root(compute_residual, u, partial(matmul, inverse))
    return attach_tangents(
        primal[0], _compute_estimates(system, u, dropped_targets, ridge)
    ), *primal[1:]


_solve = define_derivative(lambda *args: _solve_and_round(False, *args)[0], _differentiate_solution)
