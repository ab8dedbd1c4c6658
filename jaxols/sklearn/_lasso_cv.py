"""The lasso, with its penalty selected by cross-validation."""

import numbers
from typing import Any, Self

import numpy as np
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping
from sklearn.utils.validation import check_scalar, column_or_1d

from .._stored import stored_as
from ._base import LinearModel, route_metadata, to_host
from ._deferred import AnyMoments
from ._labelled import require_same_index
from ._penalties import check_alphas
from ._rows import PaddedRows


@stored_as("jaxols.sklearn")
class LassoCV(LinearModel):
    """`Lasso` of one target, with the one of `alphas` that predicts held-out rows best.

    Args:
        eps: The ratio of the smallest penalty to the largest, if `alphas` is a count.
        alphas: The penalties to try, or a count of them down from the first that zeroes `coef_`.
        fit_intercept: Whether to fit an intercept. It is never penalised.
        cv: `None` for five folds, or a number of folds, a splitter or a list of splits.
        positive: Whether to keep every coefficient non-negative.
        precompute, max_iter, tol, copy_X, verbose, n_jobs, random_state, selection: Ignored.

    Attributes:
        coef_, intercept_: (p,) and ().
        alpha_, alphas_: The chosen penalty, and all of them in descending order.
        mse_path_: (alphas, folds), the mean squared error on each fold that has weight.
        n_iter_, dual_gap_: One and zero.

    Example:
        >>> from jaxols.sklearn import LassoCV
        >>> LassoCV(alphas=[0.1, 2]).fit([[0], [1], [2], [3], [4]], [1, 3, 2, 5, 4]).alpha_
        0.1
    """

    def __init__(
        self,
        *,
        eps: float = 1e-3,
        alphas: Any = 100,
        fit_intercept: bool = True,
        precompute: Any = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        copy_X: bool = True,
        cv: Any = None,
        verbose: Any = False,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        self.eps = eps
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.tol = tol
        self.copy_X = copy_X
        self.cv = cv
        self.verbose = verbose
        self.n_jobs = n_jobs
        self.positive = positive
        self.random_state = random_state
        self.selection = selection

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Fit `X`, (n, p), to `y`, (n,). `params` go to the splitter."""
        require_same_index(X=X, y=y, sample_weight=sample_weight)
        y = y if y is None else column_or_1d(to_host(y), warn=True)
        return self._fit(X, y, sample_weight, route_metadata(self, sample_weight, params))

    def get_metadata_routing(self) -> MetadataRouter:
        mapping = MethodMapping().add(caller="fit", callee="split")
        router = MetadataRouter(owner=self).add_self_request(self)
        return router.add(splitter=check_cv(self.cv), method_mapping=mapping)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = False
        return tags

    def _fit_rows(self, rows: PaddedRows, moments: AnyMoments | None) -> None:
        splits = rows.list_splits(self.cv)
        self.alphas_ = self._build_alpha_grid(rows)
        self.mse_path_ = np.column_stack(
            [self._errors(rows.take(train), rows.take(test)) for train, test in splits]
        )
        self.alpha_ = float(self.alphas_[self.mse_path_.mean(1).argmin()])
        lasso = 2 * self.alpha_ * float(rows.weights.sum())
        self._store(self._solve(rows, moments, 0.0, lasso), None, flat=True)
        self.n_iter_, self.dual_gap_ = 1, np.float64(0)

    def _build_alpha_grid(self, rows: PaddedRows) -> np.ndarray:
        if not isinstance(self.alphas, numbers.Integral):
            return np.sort(check_alphas("alphas", self.alphas))[::-1]
        check_scalar(self.alphas, "alphas", numbers.Integral, min_val=1)
        check_scalar(self.eps, "eps", numbers.Real, min_val=0, include_boundaries="neither")
        normalised_weights, y = rows.weights / rows.weights.sum(), rows.y[:, 0]
        correlations = (
            normalised_weights * (y - self.fit_intercept * (normalised_weights @ y))
        ) @ rows.X
        max_alpha = (correlations if self.positive else np.abs(correlations)).max()
        max_alpha = max_alpha if max_alpha > 0 else np.finfo(float).resolution
        return np.geomspace(max_alpha, max_alpha * self.eps, int(self.alphas))

    def _errors(self, train: PaddedRows, test: PaddedRows) -> np.ndarray:
        lassos = 2 * train.weights.sum() * self.alphas_
        coef, intercept = train.lasso_path(self.fit_intercept, lassos, self._bounds)
        return np.average((test.y - test.X @ coef.T - intercept) ** 2, 0, test.weights)
