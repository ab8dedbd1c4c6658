"""Ridge regression in the feature space of a kernel."""

from typing import Any, Self

import jax
import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import pairwise_kernels, rbf_kernel
from sklearn.utils.validation import check_is_fitted, validate_data

import jaxols

from .._adapters import round_up_row_count
from .._execution.padding import pad_array
from .._model.alignment import ColumnNames, align_to_columns
from .._stored import stored_as
from ._base import Regressor, check_weights, reject_sparse, to_host
from ._labelled import require_same_index
from ._penalties import check_target_alphas

_FLOAT_DTYPES = [np.float64, np.float32]
_MAX_EXPANDED_EXPONENT = 1e3  # Up to this, expanded distances give 13 correct kernel digits.
_MIN_TARGET_COUNT = 8  # Smaller target counts are padded to this, to share one compiled program.


@stored_as("jaxols.sklearn")
class KernelRidge(Regressor):
    """Kernel ridge regression. As in scikit-learn it has no intercept; `fit_kernel` has one.

    Args:
        alpha: A number, or (k,) with one for each target.
        kernel, gamma, degree, coef0, kernel_params: As for scikit-learn's `KernelRidge`. The kernel
            must be positive semidefinite on the rows, which `"sigmoid"` need not be.

    Attributes:
        dual_coef_: (n,) or (n, k), in float64.
        X_fit_: The training rows, or with `kernel="precomputed"` their kernel matrix.

    Example:
        >>> from jaxols.sklearn import KernelRidge
        >>> print(KernelRidge(alpha=5).fit([[1], [2]], [1, 2]).predict([[4]]).round(2))
        [2.]
    """

    _is_float32 = False  # Whether the fitted `X` and `y` were float32, so predictions may be too.

    def __init__(
        self,
        alpha: Any = 1,
        *,
        kernel: Any = "linear",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict | None = None,
    ) -> None:
        self.alpha = alpha
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit `X`, (n, p), to `y`, (n,) or (n, k)."""
        self.__dict__.pop("dual_coef_", None)
        X, y, sample_weight = map(to_host, (X, y, sample_weight))
        reject_sparse(X)
        require_same_index(X=X, y=y, sample_weight=sample_weight)
        names = ColumnNames.from_tables(X, y)
        X, y = validate_data(self, X, y, dtype=self._dtypes, multi_output=True, y_numeric=True)
        K = self._compute_kernel(X)
        targets = y.reshape(len(y), -1)
        weights = check_weights(sample_weight, len(X))
        if not weights.any():
            raise ValueError("sample_weight is zero for every row, so there is nothing to fit.")
        n, k = targets.shape
        alpha = check_target_alphas(
            align_to_columns("alpha", self.alpha, names.y), targets.shape[1]
        )
        padded_row_count, padded_target_count = round_up_row_count(n, n), max(k, _MIN_TARGET_COUNT)
        ridge = (
            alpha[0]
            if len(alpha) == 1
            else np.pad(alpha, (0, padded_target_count - k), "maximum")[None]
        )
        with jax.enable_x64(True):
            result = jaxols.fit_kernel(
                pad_array(K, (padded_row_count, padded_row_count), K.dtype),
                pad_array(targets, (padded_row_count, padded_target_count), np.float64),
                ridge=ridge,
                intercept=False,
                weights=pad_array(weights, (padded_row_count,), np.float64),
            )
        self.X_fit_, self._names, self._is_float32 = X, names, X.dtype == y.dtype == np.float32
        self.dual_coef_ = np.array(result.coef)[:n, :k].reshape(y.shape)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the predictions at the rows of `X`: (m,) or (m, k)."""
        check_is_fitted(self, "dual_coef_")
        X = validate_data(self, self._align_columns(X), reset=False, dtype=_FLOAT_DTYPES)
        predicted = self._compute_kernel(X, self.X_fit_) @ self.dual_coef_
        return predicted.astype(X.dtype) if self._is_float32 else predicted

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    @property
    def _dtypes(self) -> list:
        """The dtypes that `fit` keeps. A precomputed kernel's dtype gives its rounding error."""
        return [*_FLOAT_DTYPES, np.float16] if self.kernel == "precomputed" else _FLOAT_DTYPES

    def _compute_kernel(self, X: np.ndarray, X_fit: np.ndarray | None = None) -> np.ndarray:
        """Compute the kernel of `X` and `X_fit` (default `X`) in float64, unless precomputed."""
        if self.kernel == "precomputed":
            if X.shape[1] != len(X if X_fit is None else X_fit):
                raise ValueError(
                    f"A precomputed X needs a column for each fitted row, but has shape {X.shape}."
                )
            return X
        X = np.asarray(X, np.float64)
        X_fit = X if X_fit is None else np.asarray(X_fit, np.float64)
        if self.kernel == "rbf":
            return _compute_rbf(X, X_fit, 1 / X.shape[1] if self.gamma is None else self.gamma)
        builtin_params = {"gamma": self.gamma, "degree": self.degree, "coef0": self.coef0}
        options = (self.kernel_params or {}) if callable(self.kernel) else builtin_params
        return pairwise_kernels(X, X_fit, self.kernel, filter_params=True, **options)


def _compute_rbf(X: np.ndarray, X_fit: np.ndarray, gamma: float) -> np.ndarray:
    """Compute the RBF kernel, avoiding the cancellation in scikit-learn's expanded distances.

    The cancellation affects rows far from the origin, so centre them or use exact differences.
    """
    centre = X_fit.mean(0)
    if gamma * ((X_fit - centre) ** 2).sum(1).max() > _MAX_EXPANDED_EXPONENT:
        return np.exp(-gamma * cdist(X, X_fit, "sqeuclidean"))
    return rbf_kernel(X - centre, None if X_fit is X else X_fit - centre, gamma)
