"""Ridge regression for many penalties at once, scored by cross-validation."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._arrays import get_real_dtype, standard_promotion
from .._execution.fallbacks import defer_fallbacks
from .._execution.jit_cache import cached_jit
from .._execution.sharding import run_on_mesh
from .._model.alignment import ColumnNames, align_rows
from .._model.conversion import is_traced
from .._model.inputs import Data, check_data, check_flag, raise_for_invalid
from .._model.result import report_status
from .._model.status import Status
from .._solvers.spectral import build_ridge_range
from .._solvers.spectral.leave_one_out import analyse_problem
from .._solvers.spectral.spectrum import normalise_targets
from .folds import Folds, can_validate, raise_for_too_few_rows
from .k_fold import cross_validate
from .result import RidgePath, check_penalties, to_path


def ridge_path(
    X: ArrayLike,
    y: ArrayLike,
    ridges: ArrayLike,
    *,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    folds: Any = None,
    standardize: bool = False,
) -> RidgePath:
    """Cross-validate `fit(X, y, ridge=ridge)` for each of `ridges`, without refitting for any.

    Works under `jit`, `vmap` and derivatives; there, bad input gives NaN and a status.

    Args:
        X: (n, p), or (n,) for one column. Any shape and any rank.
        y: (n,), or (n, k) for k targets.
        ridges: (L,), non-negative, in any order.
        intercept: Whether to fit an intercept. It is never penalised.
        weights: (n,), non-negative or boolean. A row of weight zero is ignored, even if it is NaN.
        folds: `None` leaves out one row at a time, exactly. An integer splits the rows into that
            many contiguous folds, unshuffled. (n,) labels of any type make one fold per label.
        standardize: As for `fit`. Each fold's fit scales by its own rows, and leave-one-out by all.

    Raises:
        ValueError: As `fit` does, and on concrete input if there are too few rows or folds.

    Example:
        >>> import jaxols
        >>> path = jaxols.ridge_path([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], [0, 1, 10])
        >>> print(*(f"{error:.3f}" for error in path.cv_error))
        1.811 1.697 2.102
        >>> print(f"ridge {path.best_ridge():g}, slope {path.best().coef[0]:.3f}")
        ridge 1, slope 0.727
    """
    X, y, weights, folds = align_rows(X=X, y=y, weights=weights, folds=folds)
    data = check_data(X, y, weights)._replace(ridge=check_penalties("ridges", ridges))
    parsed_folds = None if folds is None else Folds.from_argument(folds, data.X.shape)
    flags = check_flag("intercept", intercept), check_flag("standardize", standardize)
    path = _ridge_path(data, parsed_folds, *flags)
    if not is_traced(path.status) and np.asarray(path.status):
        if path.status == Status.INVALID_INPUT.value:
            raise_for_invalid(data, ("X", "y", "weights", "ridges"))
            raise_for_too_few_rows(data, parsed_folds)
        report_status(path.best(), data)
    return ColumnNames.from_tables(X, y).attach_to(path)


@defer_fallbacks
@cached_jit(static_argnums=(2, 3))
@standard_promotion()
def _ridge_path(data: Data, folds: Folds | None, intercept: bool, standardize: bool) -> RidgePath:
    def compute_path(devices: int, data: Data, folds: Folds | None) -> RidgePath:
        problem, scale_y = normalise_targets(
            data._replace(ridge=None).to_problem(intercept, devices)
        )
        ridges = jnp.asarray(data.ridge).astype(get_real_dtype(problem.dtype))
        if folds is None:
            analysis = analyse_problem(
                problem, ridges, build_ridge_range(problem, ridges, standardize)
            )
        else:
            analysis = cross_validate(problem, ridges, folds, standardize)
        analysis = analysis._replace(valid=analysis.valid & can_validate(problem, folds))
        return to_path(analysis, ridges, scale_y, problem.weight, data)

    return run_on_mesh(compute_path, data, folds)
