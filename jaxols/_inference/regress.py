"""`infer`: an `Inference` from one data set."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import divide, standard_promotion
from .._execution.fallbacks import defer_fallbacks
from .._execution.jit_cache import cached_jit
from .._execution.sharding import run_on_mesh
from .._fit import fit_data
from .._model import labels
from .._model.alignment import ColumnNames, RowLabels
from .._model.conversion import is_traced
from .._model.inputs import Data, check_data, check_flag
from .._model.result import Fit, report_status, to_fit
from .._model.status import Status
from .._solvers.direct import NormalEquations
from .covariance import Classical, Cluster, Covariance
from .inference import Inference
from .sandwich import count_degrees_of_freedom, solve_with_sandwich

_DEFAULT_COVARIANCE = Classical()


def infer(
    X: ArrayLike,
    y: ArrayLike,
    *,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    cov: Covariance = _DEFAULT_COVARIANCE,
) -> Inference:
    """Fit by least squares, with standard errors, tests and intervals.

    Works under `jit`, `vmap` and derivatives; there, bad input gives NaN and a status.

    Args:
        X: (n, p), or (n,) for one column. Real, of any rank.
        y: (n,), or (n, k) for k targets.
        intercept: Whether to fit an intercept. It comes first among the parameters.
        weights: (n,), precision weights: the inverse of each error's variance, up to a factor. A
            row of weight zero is ignored, and is not counted.
        cov: `Classical()`, `HC(kind)`, `Cluster(labels)`, `Cluster(labels, other_labels)` or
            `NeweyWest(lags)`.

    Raises:
        ValueError: As `fit` does, and on concrete input if there are no residual degrees of
            freedom or fewer than two clusters.

    Example:
        >>> import jaxols
        >>> result = jaxols.infer([0, 1, 2, 3, 4], [1, 3, 2, 5, 4])
        >>> print(f"{result.params[1]:.2f} ({result.stderr[1]:.2f}), p = {result.pvalues[1]:.3f}")
        0.80 (0.35), p = 0.104
    """
    data, intercept = check_data(X, y, weights), check_flag("intercept", intercept)
    _check_arguments(data, intercept, cov)
    if isinstance(cov, Cluster):
        cov = cov.align_to_rows(RowLabels.find(X=X, y=y, weights=weights))
    if len(data.X) <= data.columns + intercept and not any(map(is_traced, data)):
        # A wide X nearly always has no residual degrees of freedom; a plain fit detects that
        # cheaply.
        _check_fit(fit_data(data, NormalEquations(), intercept), data, intercept)
    result = _infer(data, cov, intercept)
    if not is_traced(result.status) and np.asarray(result.status):
        _check_fit(result.fit, data, intercept)
        if isinstance(cov, Cluster):
            for name, codes in zip(cov.NAMES, cov.codes, strict=False):
                labels.raise_for_groups(
                    name, codes, labels.read_weights_on_host(data.weights), "cluster"
                )
    return ColumnNames.from_tables(X, y).attach_to(result)


def _check_arguments(data: Data, intercept: bool, cov: Covariance) -> None:
    if not isinstance(cov, Covariance):
        raise TypeError(
            "cov must be jaxols.Classical(), HC(kind), Cluster(labels) or NeweyWest(lags), but "
            f"is {cov!r}."
        )
    if isinstance(cov, Cluster):
        if cov.columns:
            raise ValueError(
                f"cov is {cov!r}, but only jaxols.frame.ols can look up a column by name. Here, "
                "labels must have shape (n,), a label for each row."
            )
        labels.check_length("labels", cov.codes[0], data.X.shape)
    for name, array in (("X", data.X), ("y", data.y)):
        if array.dtype.kind == "c":
            raise TypeError(
                f"{name} is complex, but t and F tests need real data. Stack the real and "
                "imaginary parts as rows, or use fit."
            )
    if not data.columns + intercept:
        raise ValueError(
            f"There is nothing to estimate: X has shape {data.X.shape} and no intercept."
        )


def _check_fit(fit: Fit, data: Data, intercept: bool) -> None:
    report_status(fit, data, stacklevel=4)
    if is_traced(fit.rank):
        return
    weights = labels.read_weights_on_host(data.weights)
    row_count = len(data.X) if weights is None else np.count_nonzero(weights)
    if row_count <= (parameter_count := int(np.asarray(fit.rank)) + intercept):
        raise ValueError(
            f"There are no residual degrees of freedom: {row_count} rows of non-zero weight for "
            f"{parameter_count} independent parameters. Standard errors need more rows or fewer "
            "columns; for the coefficients alone, use fit."
        )


def _compute_log_likelihood(sigma: Array, count: Array, dof: Array, weights: Array | None) -> Array:
    log_weights = 0 if weights is None else jnp.log(jnp.where(weights == 0, 1, weights)).sum()
    log_sigma = jnp.where(sigma == 0, -jnp.inf, jnp.log(jnp.where(sigma == 0, 1, sigma)))
    return log_weights / 2 - count * (log_sigma + (jnp.log(2 * math.pi * dof / count) + 1) / 2)


@defer_fallbacks
@cached_jit(static_argnums=2)
@standard_promotion()
def _infer(data: Data, cov: Covariance, intercept: bool) -> Inference:
    def compute_inference(devices: int, data: Data, cov: Covariance) -> Inference:
        problem = data.to_problem(intercept, devices).pad_to_tall()
        solution, sandwich = solve_with_sandwich(problem, cov)
        fit, dtype = to_fit(solution, data), problem.dtype
        row_count, dof = count_degrees_of_freedom(problem, solution.rank)
        status = jnp.where(
            (dof > 0) & (sandwich.meat.dof > 0), fit.status, Status.INVALID_INPUT.value
        )
        valid = status != Status.INVALID_INPUT.value
        sandwich = sandwich._replace(sigma=jnp.where(valid, sandwich.sigma, jnp.nan))

        params = jnp.concatenate([fit.intercept[None], fit.coef]) if intercept else fit.coef
        loadings, identified = sandwich.compute_parameters(intercept, len(params))
        stderr = jnp.where(valid, sandwich.compute_stderr(loadings, identified), jnp.nan)
        n, m = row_count.astype(dtype), dof.astype(dtype)
        r2_adjusted = jnp.where(
            valid, 1 - (1 - solution.estimates.r2) * divide(n - intercept, m), jnp.nan
        )
        log_likelihood = _compute_log_likelihood(sandwich.sigma, n, m, problem.weights)
        return Inference(
            fit,
            params,
            data.select_targets(stderr),
            identified,
            data.select_targets(sandwich.sigma),
            data.select_targets(r2_adjusted),
            data.select_targets(log_likelihood),
            row_count,
            dof,
            status,
            sandwich,
            intercept,
            cov.describe(),
            data.weights is not None and data.weights.dtype != bool,
        )

    return run_on_mesh(compute_inference, data, cov)
