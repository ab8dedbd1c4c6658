"""The result type of `infer`."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import divide, get_epsilon, matmul, sqrt
from .._exported import exported_as
from .._model.alignment import align_rows, align_to_columns, select_columns
from .._model.compiled import compile_method, map_over_status_axes
from .._model.conversion import as_numbers, as_real, is_traced, unwrap_array
from .._model.problem import static_field
from .._model.result import Fit, format_briefly
from .._stored import stored_as
from . import wald
from .distributions import compute_critical_t, compute_log_tail
from .report import Report, build_report
from .sandwich import Sandwich
from .wald import WaldTest


@stored_as("jaxols")
@exported_as("jaxols.Inference")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Inference:
    """A fit with its uncertainty: a pytree that holds no rows.

    There are q parameters: the intercept, if one was fitted, and then the p coefficients. With k
    targets, the shapes (q,) and () below become (q, k) and (k,). Under `vmap` every field gains
    leading batch axes, and all the methods but `summary` still work.

    Attributes:
        fit: The `Fit`.
        params: (q,).
        stderr: (q,). Infinite if not identified; NaN if a robust variance is not above zero.
        identified: (q,) for any k. False for the parameters of columns that depend on each other.
        sigma: (). The standard deviation of an error of weight one.
        r2_adjusted: ().
        log_likelihood: (). For normal errors.
        nobs: The number of rows whose weight is not zero.
        dof: `nobs` minus the rank and the intercept.
        status: The fit's status, or `INVALID_INPUT` if `test_dof` or `dof` is zero.

    Example:
        >>> import jaxols
        >>> result = jaxols.infer([0, 1, 2, 3, 4], [1, 3, 2, 5, 4])
        >>> low, high = result.conf_int(0.95)[1]
        >>> print(f"The slope is between {low:.2f} and {high:.2f}.")
        The slope is between -0.30 and 1.90.
    """

    fit: Fit
    params: Array
    stderr: Array
    identified: Array
    sigma: Array
    r2_adjusted: Array
    log_likelihood: Array
    nobs: Array
    dof: Array
    status: Array
    _sandwich: Sandwich
    _has_intercept: bool = static_field()
    _covariance_name: str = static_field()
    _weighted: bool = static_field(False)
    _overall: WaldTest | None = None  # Replaces `f_test` if the columns span a constant.

    @property
    def test_dof(self) -> Array:
        """The degrees of freedom of t and F tests: `dof`, or one fewer than there are clusters."""
        return self._sandwich.meat.dof

    @property
    @compile_method
    def tvalues(self) -> Array:
        """(q,): `params / stderr`. NaN if not identified, or if both are rounding error."""
        sandwich = jax.lax.stop_gradient(self._sandwich)
        resolution = sandwich.compute_resolution(
            sandwich.compute_parameters(self._has_intercept, self._parameter_count)[0]
        )
        resolution = jnp.where(sandwich.is_exact(self.dof)[..., None, :], resolution, -1)
        infinite = jnp.copysign(jnp.inf, self.params)
        t = jnp.where(self.stderr == 0, infinite, divide(self.params, self.stderr))
        untestable = (self.stderr == jnp.inf) | (
            abs(self.params) <= self._select_targets(resolution)
        )
        return jnp.where(untestable, jnp.nan, t)

    @property
    @compile_method
    def log_pvalues(self) -> Array:
        """(q,): the natural logarithm of `pvalues`, which does not underflow."""
        return compute_log_tail(self.tvalues, 1, _expand_like(self.test_dof, self.params))

    @property
    @compile_method
    def pvalues(self) -> Array:
        """(q,): two-sided, from Student's t. NaN for a parameter that is not identified."""
        log_pvalues = self.log_pvalues
        return jnp.where(
            jnp.isnan(log_pvalues),
            jnp.nan,
            jnp.exp(jnp.where(jnp.isnan(log_pvalues), 0, log_pvalues)),
        )

    @property
    @compile_method
    def covariance(self) -> Array:
        """(q, q), or (k, q, q). NaN in the row and column of a parameter that is not identified."""
        sandwich = self._sandwich
        loadings = sandwich.compute_parameters(self._has_intercept, self._parameter_count)[0]
        left = right = loadings[..., None, :, :] * sandwich.sigma[..., None, None]
        if sandwich.meat.matrix is not None:
            left = matmul(left, sandwich.meat.matrix)
        matrix, identified = matmul(left, right.mT), self.identified[..., None, None, :]
        matrix = jnp.where(identified & identified.mT, (matrix + matrix.mT) / 2, jnp.nan)
        return self._select_targets(matrix, -3)

    @property
    @compile_method
    def f_test(self) -> WaldTest:
        """The test that every coefficient is zero. Dependent columns count once."""
        if self._overall is not None:
            return self._overall
        return self._select_test_targets(
            map_over_status_axes(self.status, wald.compute_overall_test)(self._sandwich)
        )

    @property
    def fvalue(self) -> Array:
        """(): the statistic of `f_test`."""
        return self.f_test.fvalue

    @property
    def f_pvalue(self) -> Array:
        """(): the p value of `f_test`."""
        return self.f_test.pvalue

    @property
    @compile_method
    def aic(self) -> Array:
        """(): Akaike's criterion. As in Stata and statsmodels, `sigma` is not counted."""
        return 2 * _expand_like(self.nobs - self.dof, self.sigma) - 2 * self.log_likelihood

    @property
    @compile_method
    def bic(self) -> Array:
        """(): the Bayesian information criterion."""
        penalty = (self.nobs - self.dof) * jnp.log(self.nobs.astype(self.sigma.dtype))
        return _expand_like(penalty, self.sigma) - 2 * self.log_likelihood

    def conf_int(self, level: ArrayLike = 0.95) -> Array:
        """Return each parameter's lower and upper confidence limits, (q, 2) or (q, k, 2)."""
        return self._compute_interval(self.params, self.stderr, self._level_to_alpha(level))

    def mean_interval(self, X: ArrayLike, level: ArrayLike = 0.95) -> Array:
        """Return confidence intervals, (n, 2) or (n, k, 2), for the mean of `y` at rows `X`."""
        return self._compute_row_intervals(X, level, None)

    def predict_interval(
        self, X: ArrayLike, level: ArrayLike = 0.95, *, weights: ArrayLike = 1.0
    ) -> Array:
        """Return intervals, (n, 2) or (n, k, 2), for a new `y` at rows `X` with `weights`."""
        return self._compute_row_intervals(X, level, weights)

    def leverage(self, X: ArrayLike, weights: ArrayLike | None = None) -> Array:
        """Return the hat matrix's diagonal, (n,), given the `X` and `weights` of the fit."""
        X, weights = align_rows(X=X, weights=weights)
        rows = self.fit._check_rows(X)[0]
        return self._compute_leverage(rows, self._check_fitted_weights(weights, rows))

    def cooks_distance(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None) -> Array:
        """Return how far deleting each row moves the fit, (n,) or (n, k). NaN at leverage one."""
        X, y, weights = align_rows(X=X, y=y, weights=weights)
        rows = self.fit._check_rows(X)[0]
        y = as_numbers("y", self.fit._names.match_y(y))
        weights = self._check_fitted_weights(weights, rows)
        return self._compute_cooks_distance(
            rows, self.fit._compute_residuals(rows, y, weights), weights
        )

    def wald(self, R: ArrayLike, q: ArrayLike = 0.0) -> WaldTest:
        """Return the F test of `R @ params == q`. Redundant restrictions are ignored.

        Args:
            R: (m, len(params)), or one such row.
            q: A scalar, (m,), or (m, k) for k targets.

        Raises:
            ValueError: For wrong shapes, and on concrete input for restrictions that contradict
                each other or that the data do not identify. Under `jit` those give NaN.
        """
        R, q = self._align_restrictions(unwrap_array(R), q)
        input_R, values = as_real("R", R), as_real("q", q)
        rows = input_R[None] if input_R.ndim == 1 else input_R
        if rows.ndim != 2 or rows.shape[1] != self._parameter_count or not len(rows):
            order = ", the intercept first" * self._has_intercept
            raise ValueError(
                f"R must have shape (m, {self._parameter_count}), a column for each "
                f"parameter{order}, but has shape {input_R.shape}."
            )
        shape = len(rows), *self.sigma.shape[self.status.ndim :]
        if values.shape not in ((), shape[:1], shape):
            raise ValueError(
                f"q must be a scalar or have shape {shape[:1]}, a value for each row of R, but "
                f"has shape {values.shape} and R has shape {input_R.shape}."
            )
        test, identified, consistent = self._compute_wald_test(
            rows, values[:, None] if values.ndim == 1 else values
        )
        if not is_traced(consistent) and not self.status.ndim:
            wald.raise_for_restrictions(rows, values, identified, consistent)
        return test

    def summary(self, names: Iterable[Any] | None = None, notes: Iterable[str] = ()) -> Report:
        """Return a table for each target, which prints as text, or as HTML in a notebook.

        Args:
            names: One for each parameter, or one for each column of `X`.
            notes: Footnotes to add.
        """
        return build_report(self, names, notes)

    def check(self) -> Inference:
        """Return the result if every batch element's status is `OK`, and otherwise raise."""
        self.fit.check()
        if (failed := np.asarray(self.status) != 0).any():
            where = f" in members {np.argwhere(failed)[:8].squeeze().tolist()}" * bool(failed.ndim)
            raise ValueError(
                f"INVALID_INPUT{where}: there are no residual degrees of freedom, fewer than two "
                "clusters, or a missing cluster label. A call outside jit and vmap says which."
            )
        return self

    def __repr__(self) -> str:
        fields = (
            f"{n}={format_briefly(getattr(self, n), n)}"
            for n in ("params", "stderr", "dof", "status")
        )
        return f"Inference({', '.join(fields)})"

    def _with_overall_test(self, centred: Inference) -> Inference:
        """Return a copy with the R² and F test of `centred`, this model with an intercept."""
        fit = dataclasses.replace(self.fit, r2=centred.fit.r2)
        return dataclasses.replace(
            self, fit=fit, r2_adjusted=centred.r2_adjusted, _overall=centred.f_test
        )

    @property
    def _parameter_count(self) -> int:
        return self.identified.shape[-1]

    def _select_targets(self, a: Array, axis: int = -1) -> Array:
        """Drop the target axis of `a` if `y` had none."""
        if self.fit._has_vector_target:
            return a.squeeze(axis)
        return jax.lax.slice_in_dim(a, 0, self.sigma.shape[-1], axis=axis)

    def _select_test_targets(self, test: WaldTest) -> WaldTest:
        return WaldTest._make([*map(self._select_targets, test[:3]), *test[3:]])

    def _split_restrictions(self, R: Array) -> tuple[Array, Array]:
        """Split `R`, linear functions of the parameters, into the `(c, x)` of `Sandwich`."""
        missing = self._sandwich.shift.shape[-1] + self._has_intercept - R.shape[1]
        R = jnp.pad(R, ((0, 0), (1 - self._has_intercept, missing)))
        return R[:, :1], R[:, 1:]

    def _level_to_alpha(self, level: Any) -> Any:
        array = as_real("level", level)
        if array.shape or not (is_traced(array) or 0 < array < 1):
            raise ValueError(
                f"level must be a number between 0 and 1, such as 0.95, not {level!r}."
            )
        return 1 - array

    def _align_restrictions(self, R: Any, q: Any) -> list[Any]:
        """Return `[R, q]`, with `R`'s columns in the parameters' order if both have labels."""
        labels = self.fit._names.X
        labels = labels and ("intercept",) * self._has_intercept + labels
        if getattr(R, "ndim", None) == 1:
            return [align_to_columns("R", R, labels), q]
        return align_rows(R=select_columns("R", R, labels), q=q)

    def _check_fitted_weights(self, weights: ArrayLike | None, rows: Any) -> Any:
        if weights is None and self._weighted:
            raise ValueError(
                "The fit had weights, which a result does not keep. Pass the same weights here."
            )
        return self._check_row_weights(weights, rows)

    def _check_row_weights(self, weights: ArrayLike | None, rows: Any) -> Any:
        array = as_real("weights", True if weights is None else weights)
        if not is_traced(array) and not np.all(np.asarray(array) >= 0):
            raise ValueError("weights must be non-negative, but one is negative or NaN.")
        if not array.ndim:
            return array[None]
        return self.fit._check_shape("weights", array, (*self.status.shape, rows.shape[-2]))

    def _compute_loadings(self, rows: Array) -> tuple[Array, Array]:
        c = jnp.full((rows.shape[-2], 1), self._has_intercept, self.params.dtype)
        padding = [(0, 0)] * (rows.ndim - 1) + [(0, int(rows.shape[-1] == 0))]
        return self._sandwich.compute_loadings(c, jnp.pad(rows.astype(c.dtype), padding))

    @compile_method
    def _compute_interval(self, centre: Array, stderr: Array, alpha: Array) -> Array:
        t = compute_critical_t(alpha.astype(stderr.dtype), self.test_dof)
        margin = stderr * _expand_like(t, stderr)
        return jnp.stack([centre - margin, centre + margin], -1)

    def _compute_row_intervals(
        self, X: ArrayLike, level: ArrayLike, weights: ArrayLike | None
    ) -> Array:
        X, weights = align_rows(X=X, weights=weights)
        rows, one_row = self.fit._check_rows(X)
        weights = None if weights is None else self._check_row_weights(weights, rows)
        band = self._compute_interval(
            self.fit.predict(rows),
            self._compute_row_stderr(rows, weights),
            self._level_to_alpha(level),
        )
        return self.fit._drop_row_axis(band) if one_row else band

    @compile_method
    def _compute_row_stderr(self, rows: Array, weights: Array | None) -> Array:
        stderr = self._sandwich.compute_stderr(*self._compute_loadings(rows))
        if weights is not None:
            sqrt_weights = jnp.sqrt(weights.astype(stderr.dtype))[..., None]
            stderr = jnp.hypot(stderr, self._sandwich.sigma[..., None, :] / sqrt_weights)
        return self._select_targets(stderr)

    @compile_method
    def _compute_leverage(self, rows: Array, weights: Array) -> Array:
        sqrt_weights = sqrt(weights.astype(self.params.dtype))[..., None]
        loadings = self._compute_loadings(jnp.where(sqrt_weights == 0, 0, rows))[0] * sqrt_weights
        return (loadings * loadings).sum(-1)

    @compile_method
    def _compute_cooks_distance(self, rows: Array, residuals: Array, weights: Array) -> Array:
        dtype, sandwich = self.params.dtype, self._sandwich
        leverage = self._compute_leverage(rows, weights)[..., None]
        sqrt_weights = sqrt(weights.astype(dtype))
        residuals = residuals[..., None] if self.fit._has_vector_target else residuals
        residuals = jnp.where(sqrt_weights[..., None] == 0, 0, residuals) * sqrt_weights[..., None]
        tolerance = 8 * get_epsilon(dtype) * jnp.sqrt(self._parameter_count + sandwich.inflation)
        gap = jnp.where(1 - leverage > _expand_like(tolerance, leverage), 1 - leverage, jnp.nan)
        scaled_residuals = divide(residuals, sandwich.sigma[..., None, :]) / gap
        return self._select_targets(
            scaled_residuals
            * scaled_residuals
            * leverage
            / _expand_like(self.nobs - self.dof, leverage)
        )

    @compile_method
    def _compute_wald_test(self, R: Array, q: Array) -> tuple[WaldTest, Array, Array]:
        R, q = R.astype(self.params.dtype), q.astype(self.params.dtype)

        def test_batch_element(sandwich: Sandwich, params: Array) -> tuple[WaldTest, Array, Array]:
            params = params[:, None] if params.ndim == 1 else params
            differences = matmul(R, params) - q
            term_magnitudes = matmul(abs(R), abs(params)) + abs(q)
            return wald.compute_restriction_test(
                sandwich, *self._split_restrictions(R), differences, term_magnitudes
            )

        test, identified, consistent = map_over_status_axes(self.status, test_batch_element)(
            self._sandwich, self.params
        )
        return self._select_test_targets(test), identified, consistent


def _expand_like(batch_values: Array, reference: Array) -> Array:
    """Append axes of size one to `batch_values`, so that it broadcasts against `reference`."""
    return batch_values.reshape(batch_values.shape + (1,) * (reference.ndim - batch_values.ndim))
