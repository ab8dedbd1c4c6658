"""Ridge regression, with its penalty selected by cross-validation."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping

import jaxols

from .._stored import stored_as
from ._base import IncrementalModel, merge_rows, route_metadata
from ._deferred import AnyMoments
from ._penalties import check_alphas
from ._ridge import Ridge
from ._rows import HostSolution, PaddedRows
from ._scoring import Scorer, check_scorer


@stored_as("jaxols.sklearn")
class RidgeCV(IncrementalModel):
    """Ridge regression with the one of `alphas` that predicts held-out rows best.

    `partial_fit` does not store earlier rows. It scores the first batch by leave-one-out, and
    each later one by the squared errors of the fits to the rows before it.

    Args:
        alphas: The penalties to try. Zero is allowed.
        fit_intercept: Whether to fit an intercept. It is never penalised.
        scoring: A scikit-learn scorer or its name. By default, the negative mean squared error
            for leave-one-out, and R² with `cv`. With `cv` it gets each fold's fitted `Ridge`.
        cv: `None` for exact leave-one-out, or a number of folds, a splitter or a list of splits.
        gcv_mode: Ignored.
        store_cv_results: Whether to keep `cv_results_`. Not with `cv`.
        alpha_per_target: Whether each target gets its own penalty. Not with `cv`.

    Attributes:
        coef_: (p,), or (k, p) for several targets.
        intercept_: () or (k,).
        alpha_, best_score_: (), or (k,) with `alpha_per_target`.
        cv_results_: (n, L) or (n, k, L): each row's weighted squared error when it is left out,
            or its prediction if there is a `scoring`.

    Example:
        >>> from jaxols.sklearn import RidgeCV
        >>> RidgeCV([0, 1, 10]).fit([[0], [1], [2], [3], [4]], [1, 3, 2, 5, 4]).alpha_
        1.0
    """

    _errors: tuple[np.ndarray, np.ndarray] | None  # The alphas, and their (L, k) squared errors.
    best_score_: Any
    alpha_: Any
    _scored: int  # The number of rows summed in `_errors`.

    def __init__(
        self,
        alphas: Any = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.scoring = scoring
        self.cv = cv
        self.gcv_mode = gcv_mode
        self.store_cv_results = store_cv_results
        self.alpha_per_target = alpha_per_target

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Fit `X`, (n, p), to `y`, (n,) or (n, k). `params` go to the splitter and the scorer."""
        return self._fit(X, y, sample_weight, route_metadata(self, sample_weight, params))

    def get_metadata_routing(self) -> MetadataRouter:
        router = MetadataRouter(owner=self).add_self_request(self)
        router.add(
            splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split")
        )
        if self.scoring is not None:
            mapping = MethodMapping().add(caller="fit", callee="score")
            router.add(scorer=check_scorer(self.scoring), method_mapping=mapping)
        return router

    def _fit_rows(self, rows: PaddedRows, moments: AnyMoments | None) -> None:
        alphas = check_alphas("alphas", self.alphas)
        self._errors = None
        if self.cv is not None:
            self._select_by_folds(rows, alphas)
        elif (n := np.count_nonzero(rows.weights)) < 2:
            raise ValueError(
                f"Leave-one-out needs at least 2 rows of non-zero weight, but n_samples={n}."
            )
        elif self.scoring is not None:
            self._select_alpha(alphas, self._compute_loo_scores(rows, alphas))
        else:
            return self._store(self._select_by_loo_error(rows, alphas), moments, flat=True)
        self._store(self._solve(rows, moments, self.alpha_), moments, flat=True)

    def _update_from_rows(self, rows: PaddedRows, prior_moments: jaxols.Moments | None) -> None:
        if prior_moments is None:
            return super()._update_from_rows(rows, prior_moments)
        alphas = check_alphas("alphas", self.alphas)
        if self.scoring is not None or self._errors is None:
            raise ValueError("RidgeCV.partial_fit needs scoring=None and cv=None.")
        if not np.array_equal(alphas, self._errors[0]):
            raise ValueError("alphas cannot change between batches. Call fit to start again.")
        errors = self._errors[1].copy()
        for total, alpha in zip(errors, alphas, strict=True):
            coef, intercept, _ = self._solve(rows, prior_moments, alpha)
            total += rows.weights @ (rows.y - rows.X @ coef - intercept) ** 2
        moments = merge_rows(prior_moments, rows)
        self._errors, self._scored = (alphas, errors), self._scored + len(rows.X)
        self._select_alpha(alphas, -errors / self._scored)
        self._store(self._solve(rows, moments, self.alpha_), moments, flat=True)

    def _select_alpha(self, alphas: np.ndarray, scores: np.ndarray) -> None:
        """Set `alpha_` and `best_score_` from `scores`, (L, k) or (L, 1). Ties go to the first."""
        if np.isnan(scores).all():
            raise ValueError("The score of every alpha is NaN. Change scoring or cv.")
        if self.alpha_per_target and scores.shape[1] > 1:
            self.alpha_, self.best_score_ = alphas[np.nanargmax(scores, 0)], np.nanmax(scores, 0)
        else:
            best = np.nanargmax(scores.mean(1))
            self.alpha_, self.best_score_ = float(alphas[best]), scores[best].mean()

    def _select_by_loo_error(self, rows: PaddedRows, alphas: np.ndarray) -> HostSolution:
        """Select `alpha_` by the squared leave-one-out errors, and return its fit."""
        path = rows.ridge_path(self.fit_intercept, alphas)
        errors = np.asarray(path.cv_error, np.float64)[:, : rows.y.shape[1]] * rows.weights.sum()
        self._errors, self._scored = (alphas, errors), len(rows.X)
        if self.store_cv_results:
            held_out = rows.iter_held_out_residuals(self.fit_intercept, alphas)
            self._store_cv_results(rows, [rows.weights[:, None] * a**2 for a in held_out])
        # Keep only the ridge that `path` selected: rounding could break a near tie differently.
        best = np.resize(path.best_ridge(self.alpha_per_target), errors.shape[1])
        is_selected = np.asarray(path.ridges)[:, None] == best
        self._select_alpha(alphas, np.where(is_selected, -errors / len(rows.X), np.nan))
        return rows.remove_padding(path.best(self.alpha_per_target))

    def _compute_loo_scores(self, rows: PaddedRows, alphas: np.ndarray) -> np.ndarray:
        """Return leave-one-out scores: (L, k) with `alpha_per_target`, and otherwise (L, 1)."""
        scorer, scores, results = Scorer(self.scoring, rows.user_arguments, folds=False), [], []
        y = rows.y.astype(np.float64)
        for residuals in rows.iter_held_out_residuals(self.fit_intercept, alphas):
            predicted = y - residuals
            pairs = [(predicted, y)]
            if self.alpha_per_target or not self._target_shape:
                pairs = list(zip(predicted.T, y.T, strict=True))
            scores.append([scorer.score_predictions(*pair) for pair in pairs])
            if self.store_cv_results:
                results.append(predicted)
        if self.store_cv_results:
            self._store_cv_results(rows, results)
        return np.array(scores)

    def _store_cv_results(self, rows: PaddedRows, results: list[np.ndarray]) -> None:
        stacked = np.stack(results, -1, dtype=rows.y.dtype)
        self.cv_results_ = stacked.reshape(len(stacked), *self._target_shape, -1)

    def _select_by_folds(self, rows: PaddedRows, alphas: np.ndarray) -> None:
        if self.store_cv_results or self.alpha_per_target:
            raise ValueError("store_cv_results and alpha_per_target need cv=None.")
        splits = rows.list_splits(self.cv)
        scoring = "r2" if self.scoring is None else self.scoring
        scores = self._compute_fold_scores(rows, alphas, splits, scoring)
        if np.isnan(scores).all() and any(len(rows.weights[test]) == 1 for _, test in splits):
            warnings.warn(
                "The score is undefined on a fold of one row, so best_score_ is NaN and alpha_ has "
                "the least squared error. Pass scoring='neg_mean_squared_error', or larger folds.",
                stacklevel=4,
            )
            self._select_alpha(
                alphas, self._compute_fold_scores(rows, alphas, splits, "neg_mean_squared_error")
            )
            self.best_score_ = np.float64(np.nan)
        else:
            self._select_alpha(alphas, scores)

    def _compute_fold_scores(
        self, rows: PaddedRows, alphas: np.ndarray, splits: list, scoring: Any
    ) -> np.ndarray:
        """Return the mean score over `splits` for each of `alphas`: (L, 1)."""
        scorer, scores = Scorer(scoring, rows.user_arguments, folds=True), []
        for train, test in splits:
            training = rows.take(train)
            models = map(
                self._build_ridge,
                alphas,
                training.fit_ridges(self.fit_intercept, alphas),
                strict=True,
            )
            scores.append([scorer.score_fold(model, test) for model in models])
        return np.mean(scores, 0)[:, None]

    def _build_ridge(self, alpha: float, solution: HostSolution) -> Ridge:
        """Return a fitted `Ridge` that holds one fold's `solution`, to pass to a scorer."""
        model = Ridge(alpha, fit_intercept=self.fit_intercept)
        for name in ("n_features_in_", "feature_names_in_", "_names", "_target_shape"):
            if hasattr(self, name):
                setattr(model, name, getattr(self, name))
        model._store(solution, None)
        return model
