"""Kernel ridge regression for many penalties at once, scored by cross-validation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._arrays import abs2, divide, get_real_dtype, matmul, standard_promotion, to_float64
from .._autodiff import attach_tangents, define_derivative
from .._execution.batches import map_in_batches, run_in_float64
from .._execution.jit_cache import cached_jit
from .._execution.sharding import run_on_mesh
from .._model.alignment import ColumnNames, align_rows
from .._model.conversion import is_traced
from .._model.inputs import Data, check_flag
from .._model.problem import Problem
from .._model.result import report_status
from .._model.status import Status
from .._paths.folds import (
    FoldBlocks,
    Folds,
    can_validate,
    raise_for_too_few_rows,
    sum_by_loop,
    sum_by_scan,
)
from .._paths.result import RidgePath, check_penalties, to_path
from .._solvers.spectral.kernel import KernelSpectrum
from .._solvers.spectral.leave_one_out import Analysis
from .._solvers.spectral.spectrum import normalise_targets
from .inputs import build_kernel_problem, check_kernel, raise_for_kernel, symmetrize_kernel
from .system import compute_kernel_spectrum, decompose_kernel, is_kernel_fit_accurate


def kernel_path(
    K: ArrayLike,
    y: ArrayLike,
    ridges: ArrayLike,
    *,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    folds: Any = None,
) -> RidgePath:
    """Cross-validate `fit_kernel(K, y, ridge=ridge)` for each of `ridges`.

    `K` is as for `fit_kernel`, and the other arguments as for `ridge_path`. `cv_error` has
    derivatives in `K`, so that a kernel's parameters can be learned.

    Example:
        >>> import numpy as np, jaxols
        >>> x = np.arange(5.0)
        >>> path = jaxols.kernel_path(np.outer(x, x), [1, 3, 2, 5, 4], [1, 10])
        >>> print(*(f"{error:.3f}" for error in path.cv_error))
        1.697 2.102
    """
    K, y, weights, folds = align_rows(K=K, y=y, weights=weights, folds=folds)
    data, K = check_kernel(K, y, weights)
    data = data._replace(ridge=check_penalties("ridges", ridges))
    parsed_folds = None if folds is None else Folds.from_argument(folds, data.X.shape)
    path = _kernel_path(data, parsed_folds, check_flag("intercept", intercept))
    if not is_traced(path.status) and np.asarray(path.status):
        if path.status == Status.INVALID_INPUT.value:
            raise_for_kernel(data, "ridges")
            raise_for_too_few_rows(data, parsed_folds)
        report_status(path.best(), data.drop_rows(), is_kernel=True)
    return ColumnNames.from_tables(K, y).attach_to(path)


@cached_jit(static_argnums=2)
@standard_promotion()
def _kernel_path(data: Data, folds: Folds | None, intercept: bool) -> RidgePath:
    def compute_path(_: int, data: Data, folds: Folds | None) -> RidgePath:
        problem, valid = symmetrize_kernel(build_kernel_problem(data, intercept))
        problem, scale_y = normalise_targets(problem)
        ridges = jnp.asarray(data.ridge).astype(get_real_dtype(problem.dtype))
        spectrum = compute_kernel_spectrum(problem)
        errors = (
            _compute_leave_one_out_errors(spectrum, ridges)
            if folds is None
            else _compute_fold_errors(problem, ridges, folds)
        )
        valid &= jnp.isfinite(spectrum.effects).all() & can_validate(problem, folds)
        accurate = is_kernel_fit_accurate(problem, spectrum, ridges[:, None])
        analysis = Analysis(spectrum, 0 * scale_y, errors, valid, accurate)  # type: ignore[arg-type]
        return to_path(analysis, ridges, scale_y, problem.weight, data)

    return run_on_mesh(compute_path, data, folds)


def _compute_leave_one_out_errors(s: KernelSpectrum, ridges: Array) -> Array:
    """Return the sum of squared leave-one-out residuals, (L, k).

    A row's held-out residual is its dual coefficient over its entry of the inverse's diagonal.
    See Allen (1974), "The relationship between variable selection and data augmentation and a
    method for prediction". Null directions take their limit as the ridge vanishes.
    """

    def compute_ridge_errors(ridge: Array) -> Array:
        limit_ridge = lax.stop_gradient(
            jnp.where(ridge > 0, jnp.maximum(ridge * s.unit, s.floor), s.noise)
        )
        weighted = s.solve(ridge, s.vectors.conj(), limit_ridge).conj()
        inverse_diagonal = (weighted * s.vectors.conj()).real.sum(1)
        return abs2(matmul(weighted, s.effects) * divide(1, inverse_diagonal)[:, None]).sum(0)

    return map_in_batches(compute_ridge_errors, ridges, s.vectors.size + s.effects.size)


@run_in_float64
def _compute_primal_fold_errors(problem: Problem, ridges: Array, folds: Folds) -> Array:
    """Compute in float64, since cancellation in a prediction grows as the ridge decreases."""
    fold_blocks = FoldBlocks.from_folds(problem, folds)
    compute_spectrum = jax.jit(lambda rows: decompose_kernel(rows)[0])
    return fold_blocks.sum_fold_errors(
        sum_by_loop, folds.limit, compute_spectrum, to_float64(ridges)
    ).astype(ridges.dtype)


def _differentiate_fold_errors(problem: Problem, ridges: Array, folds: Folds) -> Array:
    differentiable_errors = FoldBlocks.from_folds(problem, folds).sum_fold_errors(
        sum_by_scan, folds.limit, compute_kernel_spectrum, ridges
    )
    return attach_tangents(
        _compute_primal_fold_errors(*lax.stop_gradient((problem, ridges)), folds),
        differentiable_errors,
    )


_compute_fold_errors = define_derivative(_compute_primal_fold_errors, _differentiate_fold_errors)
