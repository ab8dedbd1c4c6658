"""The estimators' base classes: input checks, the summary for `partial_fit`, and `predict`."""

import math
from typing import Any, Self

import jax
import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils import Bunch
from sklearn.utils.metadata_routing import AutoRequestMixin, process_routing
from sklearn.utils.validation import check_array, check_is_fitted, check_scalar, validate_data

import jaxols

from .._model.alignment import UNNAMED, ColumnNames, has_member
from .._model.conversion import unwrap_array
from .._model.narrowing import check_narrowing
from ._deferred import AnyMoments, resolve_moments
from ._labelled import has_text_labels, match_columns, require_same_index
from ._rows import HostSolution, PaddedRows, UserArguments

# A summary grows as the square of the features, so `fit` keeps none for more than this many.
SUMMARISED_FEATURES = 256


class Regressor(AutoRequestMixin, MultiOutputMixin, RegressorMixin, BaseEstimator):
    """A regressor that records the labels of its columns and targets."""

    _names: ColumnNames = UNNAMED

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R² of `predict(X)`, averaged over the targets."""
        require_same_index(X=X, y=y, sample_weight=sample_weight)
        X, y, sample_weight = map(to_host, (X, y, sample_weight))
        return super().score(X, match_columns("y", y, self._names.y), sample_weight)

    def _align_columns(self, X: Any) -> Any:
        """Align `X` to the fitted columns, unless scikit-learn compares their text labels."""
        X, has_names = (to_host(X), hasattr(self, "feature_names_in_") and has_text_labels(X))
        return X if has_names else match_columns("X", X, self._names.X)


class LinearModel(Regressor):
    """The base of the linear estimators. Subclasses implement `_learn`."""

    fit_intercept: bool
    coef_: np.ndarray
    intercept_: Any
    _moments: AnyMoments | None
    _target_shape: tuple[int, ...]  # Of one row of `y`.

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit `X`, (n, p), to `y`, (n,) or (n, k), and discard any earlier fit."""
        return self._fit(X, y, sample_weight)

    def _fit(self, X: Any, y: Any, weights: Any, routed: Any = None) -> Self:
        """Validate and fit. `routed` holds the metadata for a splitter and a scorer."""
        # A fit that fails must not leave the old coefficients under the new columns' names.
        for name in ("coef_", "cv_results_", "_moments"):
            self.__dict__.pop(name, None)
        rows = self._check_rows(X, y, weights, None, is_complete=True)
        rows.user_arguments = rows.user_arguments._replace(routed=routed)
        with jax.enable_x64(True):
            self._fit_rows(
                rows, rows.summarise_lazily() if rows.X.shape[1] <= SUMMARISED_FEATURES else None
            )
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the predictions at the rows of `X`: (n,) or (n, k)."""
        check_is_fitted(self)
        X = validate_data(self, self._align_columns(X), reset=False, dtype=[np.float64, np.float32])
        return X @ self.coef_.T + self.intercept_

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def _fit_rows(self, rows: PaddedRows, moments: AnyMoments | None) -> None:
        """Set the fitted attributes from `moments`, or from `rows` if there are none."""
        raise NotImplementedError

    def _check_rows(
        self,
        X: Any,
        y: Any,
        weights: Any,
        prior_moments: jaxols.Moments | None,
        is_complete: bool = False,
    ) -> PaddedRows:
        """Validate the inputs, and return them as `PaddedRows`.

        `prior_moments` summarises earlier batches. `is_complete` is false in `partial_fit`.
        """
        check_scalar(self.fit_intercept, "fit_intercept", (bool, np.bool_))
        check_scalar(getattr(self, "positive", False), "positive", (bool, np.bool_))
        X, y, weights = map(to_host, (X, y, weights))
        reject_sparse(X)
        require_same_index(X=X, y=y, sample_weight=weights)
        if prior_moments is not None:
            X, y = self._align_columns(X), match_columns("y", y, self._names.y)
        arguments = UserArguments(X, y, weights, jax.enable_x64.value)
        names = ColumnNames.from_tables(X, y)
        options = {"dtype": [np.float64, np.float32], "multi_output": True, "y_numeric": True}
        if prior_moments is None and _are_checked_arrays(X, y):
            self.__dict__.pop("feature_names_in_", None)
            self.n_features_in_ = X.shape[1]
        else:
            X, y = validate_data(self, X, y, reset=prior_moments is None, **options)
            y = check_array(y, ensure_2d=False, dtype=options["dtype"], input_name="y")
        weights = check_weights(weights, len(X))
        if np.isscalar(arguments.weights):
            arguments = arguments._replace(weights=weights)
        columns = y.reshape(len(y), -1)
        if prior_moments is not None:
            if columns.shape[1] != (expected := math.prod(self._target_shape)):
                raise ValueError(f"y has shape {y.shape}, but earlier rows had {expected} targets.")
            self._names = self._names.fill_missing(names)
            widths = (prior_moments.columns, prior_moments.targets[0])
            for name, array in ("X", X), ("y", columns):
                check_narrowing(name, array, prior_moments.dtype, weights, variation=True)
            columns = columns.astype(prior_moments.dtype, copy=False)
            return PaddedRows(X, columns, weights, widths, complete=False)
        if not weights.any():
            raise ValueError("sample_weight is zero for every row, so there is nothing to fit.")
        self._target_shape, self._names = y.shape[1:], names
        # One batch does not show whether float32 is precise enough for later batches.
        dtype = X.dtype if is_complete else np.promote_types(X.dtype, y.dtype)
        return PaddedRows(
            X,
            _cast_if_accurate(columns, dtype),
            weights,
            user_arguments=arguments,
            complete=is_complete,
        )

    @property
    def _bounds(self) -> Any:
        return (0.0, None) if getattr(self, "positive", False) else None

    def _solve(
        self, rows: PaddedRows, moments: AnyMoments | None, ridge: Any, lasso: float = 0
    ) -> HostSolution:
        """Solve from `moments`, or from `rows` if it is `None`. `ridge` is a scalar or (k,).

        A float32 lasso or bounded fit uses complete `rows`, which are more precise than `moments`.
        """
        ridge_arg, *others = np.unique(ridge).tolist()
        if others:  # Pad with the largest ridge, which cannot worsen the conditioning.
            ridge_arg = np.pad(ridge, (0, rows.widths[1] - len(ridge)), "maximum")[None]
        # With a lasso or bounds, omit a zero ridge: passing it would compile the ridge code path.
        kwargs = {"ridge": ridge_arg} if others or ridge_arg or not (lasso or self._bounds) else {}
        prefers_rows = rows.complete and rows.y.dtype == np.float32 and (lasso or self._bounds)
        fit = rows.fit if moments is None or prefers_rows else moments.fit
        return rows.remove_padding(
            fit(self.fit_intercept, **kwargs, lasso=lasso, bounds=self._bounds)
        )

    def _store(self, solution: HostSolution, moments: AnyMoments | None, flat: bool) -> None:
        """Store `solution` in scikit-learn's shapes. `flat` makes `coef_` 1-D for `y` of (n, 1)."""
        coef, intercept = np.ascontiguousarray(solution.coef.T), solution.intercept
        self.coef_ = coef[0] if len(coef) == 1 and (flat or not self._target_shape) else coef
        self.intercept_ = intercept.reshape(self._target_shape)[()] if self.fit_intercept else 0.0
        self._moments = moments


class IncrementalModel(LinearModel):
    """A linear model that can continue fitting from a summary of its earlier rows."""

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add these rows to those seen so far, in memory that does not grow with their number.

        It can follow `fit` if there are at most 256 features.
        """
        prior_moments = resolve_moments(getattr(self, "_moments", None))
        if prior_moments is None and self.__sklearn_is_fitted__():
            raise ValueError(
                f"partial_fit cannot follow fit with more than {SUMMARISED_FEATURES} features, "
                "because fit keeps no summary of so many. Use partial_fit for the first batch too."
            )
        rows = self._check_rows(X, y, sample_weight, prior_moments)
        with jax.enable_x64(True):
            self._update_from_rows(rows, prior_moments)
        return self

    def _update_from_rows(self, rows: PaddedRows, prior_moments: jaxols.Moments | None) -> None:
        self._fit_rows(rows, merge_rows(prior_moments, rows))


def merge_rows(prior_moments: jaxols.Moments | None, rows: PaddedRows) -> jaxols.Moments:
    return rows.summarise() if prior_moments is None else prior_moments.merge(rows.summarise())


def to_host(value: Any) -> Any:
    """Convert another library's array to NumPy for scikit-learn. Return tables unchanged."""
    array = unwrap_array(value)
    if not isinstance(array, np.ndarray | jax.Array) or isinstance(array, np.ma.MaskedArray):
        return value
    array = np.asarray(array)
    return array.astype(np.float32) if array.dtype.kind == "V" and not array.dtype.names else array


def route_metadata(estimator: Any, sample_weight: Any, params: dict[str, Any]) -> Any:
    """Return the arguments of `fit` that the splitter and the scorer of `estimator` request."""
    if get_config()["enable_metadata_routing"]:
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        return process_routing(estimator, "fit", **weights, **params)
    if params.keys() - {"groups"}:
        raise ValueError(
            f"fit got the extra arguments {sorted(params)}, which need "
            "sklearn.set_config(enable_metadata_routing=True)."
        )
    return Bunch(splitter=Bunch(split=params))


def reject_sparse(X: Any) -> None:
    if has_member(X, "todense"):
        raise TypeError("X is sparse, which is not supported. Pass X.toarray().")


def check_weights(weights: Any, rows: int) -> np.ndarray:
    if weights is None:
        return np.broadcast_to(1.0, rows)
    weights = np.full(rows, weights) if np.isscalar(weights) else weights
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(
            f"sample_weight must have shape ({rows},), one for each row of X, but has shape "
            f"{weights.shape}."
        )
    if weights.min() < 0:
        raise ValueError(
            f"Negative values in data passed to `sample_weight`: row {weights.argmin()} has "
            f"{weights.min()}."
        )
    return weights


def _are_checked_arrays(X: Any, y: Any) -> bool:
    """Return whether scikit-learn's checks, which cost as much as a small fit, would do nothing."""
    if not all(type(a) is np.ndarray and a.dtype in (np.float64, np.float32) for a in (X, y)):
        return False
    has_shapes = X.ndim == 2 and y.ndim in (1, 2) and len(X) == len(y) and X.size * y.size > 0
    with np.errstate(all="ignore"):
        return has_shapes and bool(np.isfinite(X.sum() + y.sum()))


def _cast_if_accurate(y: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast `y` to `dtype`, unless rounding loses its variation, as float32 does for timestamps."""
    if y.dtype.itemsize <= dtype.itemsize:
        return y.astype(dtype, copy=False)
    with np.errstate(over="ignore"):
        narrowed = y.astype(dtype)
    spread = np.ptp(y, axis=0)
    is_inaccurate = np.abs(narrowed - y).max(0) > 1e-4 * np.where(spread > 0, spread, np.abs(y[0]))
    return y if is_inaccurate.any() else narrowed
