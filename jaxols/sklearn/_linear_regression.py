"""Least squares with no penalty."""

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._stored import stored_as
from ._base import IncrementalModel
from ._deferred import AnyMoments, resolve_moments
from ._rows import PaddedRows


@stored_as("jaxols.sklearn")
class LinearRegression(IncrementalModel):
    """Ordinary least squares. For linearly dependent columns, `coef_` has the minimum norm.

    Args:
        fit_intercept: Whether to fit an intercept.
        copy_X, tol, n_jobs: Ignored. `X` is never changed, and the rank needs no tolerance.
        positive: Whether to keep every coefficient non-negative.

    Attributes:
        coef_: (p,), or (k, p) for a `y` of (n, k).
        intercept_: () or (k,).
        rank_: The rank of `X`, centred if there is an intercept. `rank_` and `singular_` need
            `positive=False`.

    Example:
        >>> from jaxols.sklearn import LinearRegression
        >>> model = LinearRegression().fit([[0], [1], [2]], [1, 3, 2])
        >>> print(model.partial_fit([[3], [4]], [5, 4]).coef_)
        [0.8]
    """

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        positive: bool = False,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.tol = tol
        self.n_jobs = n_jobs
        self.positive = positive

    @property
    def singular_(self) -> np.ndarray:
        """The singular values of `X`, (min(n, p),), to about 1e-8 of the largest in float64."""
        check_is_fitted(self, "rank_")
        values = np.zeros(min(self._count, self.n_features_in_), self.coef_.dtype)
        squares = self._squares
        if self._moments is not None:
            squares = np.linalg.eigvalsh(resolve_moments(self._moments).gram(self._centred))[::-1]
        values[: self.rank_] = np.sqrt(np.maximum(squares[: self.rank_], 0))
        return values

    def _fit_rows(self, rows: PaddedRows, moments: AnyMoments | None) -> None:
        solution = self._solve(rows, moments, 0.0)
        self._store(solution, moments, flat=False)
        if self.positive:
            self.__dict__.pop("rank_", None)
            return
        self.rank_, self._centred = solution.rank, self.fit_intercept
        self._count = len(rows.X) if moments is None else moments.count
        # With `moments`, `singular_` computes the squared singular values on demand.
        self._squares = (
            _compute_squared_singular_values(rows, self.fit_intercept)
            if moments is None
            else np.empty(0)
        )


def _compute_squared_singular_values(rows: PaddedRows, intercept: bool) -> np.ndarray:
    """Return the squared singular values of the weighted `rows.X`, largest first."""
    centring_weights = rows.weights / rows.weights.sum() * intercept
    X = rows.X - centring_weights @ rows.X
    X *= np.sqrt(rows.weights)[:, None]
    return np.linalg.eigvalsh(X.T @ X if len(X) > X.shape[1] else X @ X.T)[::-1]
