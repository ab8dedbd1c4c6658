"""Pads scikit-learn's arrays to the few shapes that are compiled, and unpads the results."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.model_selection import check_cv
from sklearn.utils import indexable

import jaxols

from .._adapters import round_up_row_count
from .._execution.padding import pad_array, upload_arrays
from .._model.inputs import Data
from .._paths.factor import compute_ridge_factor
from .._paths.lasso import fit_lassos_for_scoring
from ._deferred import AnyMoments, DeferredMoments

# Small data is zero-padded to one of these column counts and to this target count. The padding
# gets zero coefficients. With the intercept, the column counts fill whole SIMD vectors.
_SMALL_ROWS, _SMALL_COLUMNS, _SMALL_TARGETS = 1024, (15, 31), 8


class HostSolution(NamedTuple):
    coef: np.ndarray  # (p, k)
    intercept: np.ndarray  # (k,)
    rank: int


class UserArguments(NamedTuple):
    """The arguments as the user passed them, which is how scorers and splitters expect them."""

    X: Any
    y: Any
    weights: Any
    is_x64_enabled: bool = False  # The caller's x64 flag, restored for scorers and splitters.
    routed: Any = None  # From `route_metadata`.

    def get_params(self, consumer: str, method: str) -> dict[str, Any] | None:
        return (self.routed or {}).get(consumer, {}).get(method)


class PaddedRows:
    """Checked data in one dtype: `X` (n, p), `y` (n, k) and `weights` (n,).

    The methods need x64 to be on. `widths` holds the padded column and target counts.
    Rows are `complete` if no earlier batch has to be fitted with them.
    """

    def __init__(
        self,
        X: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        widths: tuple[int, int] | None = None,
        *,
        complete: bool = True,
        user_arguments: UserArguments | None = None,
    ) -> None:
        self.X, self.y, self.weights, self.complete = X, y, weights, complete
        self.user_arguments = user_arguments or UserArguments(X, y, weights)
        (n, p), k = X.shape, y.shape[1]
        candidate_widths = [width for width in _SMALL_COLUMNS if width >= p]
        is_small = n <= _SMALL_ROWS and candidate_widths and k <= _SMALL_TARGETS
        self.widths = widths or ((candidate_widths[0], _SMALL_TARGETS) if is_small else (p, k))

    def list_splits(self, cv: Any) -> list:
        params = self.user_arguments.get_params("splitter", "split") or {}
        with jax.enable_x64(self.user_arguments.is_x64_enabled):
            splits = list(
                check_cv(cv).split(
                    *indexable(self.user_arguments.X, self.user_arguments.y), **params
                )
            )
        if not splits:
            raise ValueError("cv gave no splits. If it is a generator that was used, pass a list.")
        # A split with no weight on one side has nothing to fit or nothing to score.
        splits = [split for split in splits if all(self.weights[rows].any() for rows in split)]
        if not splits:
            raise ValueError(
                "Split 0 of cv trains on no rows of non-zero weight or tests on none, and so do "
                "all the others. Change cv or sample_weight."
            )
        return splits

    def take(self, index: np.ndarray) -> PaddedRows:
        return PaddedRows(self.X[index], self.y[index], self.weights[index], self.widths)

    @functools.cached_property
    def _padded(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        (p, k), dtype = self.widths, self.y.dtype
        n = round_up_row_count(len(self.X), p)
        X, y = pad_array(self.X, (n, p), dtype), pad_array(self.y, (n, k), dtype)
        return upload_arrays((X, y, pad_array(self.weights, (n,), dtype)))

    @property
    def _path_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The padded arrays, kept wide if `n <= p` because that decomposition is more accurate."""
        n, p = self.X.shape
        rows = max(n, self.widths[0] - 1) if n <= p else None
        X, y, weights = self._padded
        return X[:rows], y[:rows], weights[:rows]

    def summarise(self) -> jaxols.Moments:
        return jaxols.Moments.of(*self._padded)

    def summarise_lazily(self) -> AnyMoments:
        """Defer the summary if the rows are few and more than the columns."""
        is_small = len(self.X) <= _SMALL_ROWS and self.widths[1] == _SMALL_TARGETS
        if is_small and self.X.shape[1] < np.count_nonzero(self.weights):
            return DeferredMoments(*self._padded, self.y.shape[1])
        return self.summarise()

    def fit(self, intercept: bool, **terms: Any) -> jaxols.Fit:
        X, y, weights = self._padded
        return jaxols.fit(X, y, intercept=intercept, weights=weights, **terms)

    def ridge_path(self, intercept: bool, ridges: np.ndarray) -> jaxols.RidgePath:
        X, y, weights = self._path_arrays
        return jaxols.ridge_path(X, y, ridges, intercept=intercept, weights=weights)

    def lasso_path(
        self, intercept: bool, lassos: np.ndarray, bounds: Any
    ) -> tuple[np.ndarray, ...]:
        """Return the coefficients (L, p) and the intercepts (L,) for the first target."""
        X, y, weights = self._path_arrays
        path = fit_lassos_for_scoring(
            Data(X, y[:, 0], weights, None), lassos, bounds, bool(intercept)
        )
        return np.asarray(path.coef)[:, : self.X.shape[1]], np.asarray(path.intercept)

    def fit_ridges(self, intercept: bool, ridges: np.ndarray) -> list[HostSolution]:
        """Return one solution for each of `ridges`."""
        if np.count_nonzero(self.weights) < 2:  # `ridge_path` needs 2 rows for leave-one-out.
            return [
                self.remove_padding(self.fit(intercept, ridge=ridge)) for ridge in ridges.tolist()
            ]
        path = self.ridge_path(intercept, ridges)
        coefs, intercepts, rank = jax.device_get((path.coef, path.intercept, path.best().rank))
        return [
            self.remove_padding(HostSolution(*fit, rank))
            for fit in zip(coefs, intercepts, strict=True)
        ]

    def iter_held_out_residuals(self, intercept: bool, ridges: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the leave-one-out residuals, (n, k) in float64, for each of `ridges`."""
        factor, (n, k) = compute_ridge_factor(*self._path_arrays, intercept), self.y.shape
        sqrt_weights = np.sqrt(self.weights.astype(self.y.dtype), dtype=np.float64)
        is_zero_weight = sqrt_weights == 0
        for ridge, weighted in zip(ridges, factor.iter_held_out_residuals(ridges), strict=True):
            residuals = (
                np.asarray(weighted)[:n, :k] / np.where(is_zero_weight, 1, sqrt_weights)[:, None]
            )
            if is_zero_weight.any():  # The full fit already excludes rows of weight zero.
                coef, constant = jax.device_get(
                    factor.compute_parameters(np.full(self.widths[1], ridge))
                )
                predicted = self.X[is_zero_weight] @ coef[: self.X.shape[1], :k] + constant[:k]
                residuals[is_zero_weight] = self.y[is_zero_weight] - predicted
            yield residuals

    def remove_padding(self, fit: jaxols.Fit | HostSolution) -> HostSolution:
        coef, intercept, rank = map(np.asarray, (fit.coef, fit.intercept, fit.rank))
        p, k, dtype = self.X.shape[1], self.y.shape[1], self.y.dtype
        return HostSolution(coef[:p, :k].astype(dtype), intercept[:k].astype(dtype), int(rank))
