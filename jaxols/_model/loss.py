"""The objective that every solver minimises."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._arrays import abs2, get_real_dtype, mask_rows, matmul, standard_promotion
from .._execution.jit_cache import cached_jit
from .._execution.sharding import run_on_mesh
from .alignment import ColumnNames, align_to_columns, select_columns
from .conversion import as_numbers
from .inputs import Data, check_data, get_working_dtype
from .penalty import Penalty, to_matrix
from .penalty_inputs import NO_PENALTY, check_penalty
from .problem import sum_weighted_squares


def compute_loss(
    coef: Array, intercept: Array, X: Array, y: Array, weights: Array | None, ridge: Array | None
) -> Array:
    """Return each target's squared error plus ridge penalty, for `coef` (p, k) and `y` (n, k)."""
    residuals = mask_rows(weights, y) - intercept - matmul(mask_rows(weights, X), coef)
    penalty = 0 if ridge is None else (to_matrix(ridge) * abs2(coef)).sum(0)
    return sum_weighted_squares(residuals, weights) + penalty


def squared_error(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    *,
    intercept: ArrayLike = 0.0,
    weights: ArrayLike | None = None,
    ridge: ArrayLike = NO_PENALTY,
    lasso: ArrayLike = NO_PENALTY,
) -> Array:
    """Compute the objective that `fit` minimises, with its penalties, summed over all targets.

    `coef` is (p,) or (p, k), as `y` is (n,) or (n, k). `intercept` is a scalar or (k,). The other
    arguments are as for `fit`.

    Example:
        >>> import jaxols
        >>> print(jaxols.squared_error([1.0], [0.0, 1.0, 2.0], [1.0, 1.0, 4.0]))
        5.0
    """
    data, names = check_data(X, y, weights), ColumnNames.from_tables(X, y)
    penalty = check_penalty(data, names, ridge, lasso)
    return _compute_squared_error(*check_parameters(coef, intercept, data, names), data, penalty)


def check_parameters(
    coef: ArrayLike, intercept: ArrayLike, data: Data, names: ColumnNames, name: str = "coef"
) -> tuple[Array, Array]:
    coef = select_columns(name, align_to_columns(name, coef, names.X), names.y)
    intercept = align_to_columns("intercept", intercept, names.y)
    array, targets = as_numbers(name, coef), data.y.shape[1:]
    if array.shape != (data.columns, *targets) and (data.X.ndim > 1 or array.shape != targets):
        raise ValueError(
            f"{name} must have shape {(data.columns, *targets)}, but has shape {array.shape}; "
            f"X has shape {data.X.shape} and y has shape {data.y.shape}."
        )
    constant = as_numbers("intercept", intercept)
    if constant.shape not in ((), targets):
        raise ValueError(
            f"intercept must be a scalar or have shape {targets}, but has shape {constant.shape} "
            f"and y has shape {data.y.shape}."
        )
    # A Python number stays weakly typed, so that it does not promote float32.
    return array, intercept if isinstance(intercept, int | float) else constant  # type: ignore[return-value]


@cached_jit()
@standard_promotion()
def _compute_squared_error(coef: Array, intercept: Array, data: Data, penalty: Penalty) -> Array:
    def compute_objective(
        _: int, coef: Array, intercept: Array, data: Data, penalty: Penalty
    ) -> Array:
        X, y, weights, _ridge = data.to_arrays()
        ridge, lasso = (
            None if a is None else a.astype(get_real_dtype(X.dtype))
            for a in (penalty.ridge, penalty.lasso)
        )
        coef = coef.astype(get_working_dtype(coef, X)).reshape(X.shape[1], y.shape[1])
        smooth_loss = jnp.sum(
            compute_loss(coef, intercept, X.astype(coef.dtype), y, weights, ridge)
        )
        if lasso is None:
            return smooth_loss
        is_pinned = (to_matrix(lasso) == jnp.inf) & (coef == 0)
        return smooth_loss + (jnp.where(is_pinned, 0, to_matrix(lasso)) * jnp.abs(coef)).sum()

    return run_on_mesh(compute_objective, coef, intercept, data, penalty)
