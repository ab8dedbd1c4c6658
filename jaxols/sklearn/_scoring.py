"""Calls a scorer with the arguments that scikit-learn's `RidgeCV` would give it."""

import inspect
import warnings
from typing import Any

import jax
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import check_scoring
from sklearn.utils import _safe_indexing, indexable

from ._rows import UserArguments


class Scorer:
    """A `scoring` bound to its data, for folds if `folds` and otherwise for leave-one-out."""

    def __init__(self, scoring: Any, user_arguments: UserArguments, *, folds: bool) -> None:
        self._scorer, self._given = check_scorer(scoring), user_arguments
        params = user_arguments.get_params("scorer", "score")
        if params is None:
            is_weighted = user_arguments.weights is not None and _check_weight_support(
                self._scorer, folds
            )
            params = {"sample_weight": user_arguments.weights} if is_weighted else {}
        elif (
            "sample_weight" in params
        ):  # In `user_arguments`, a scalar weight is expanded to an array.
            params = {**params, "sample_weight": user_arguments.weights}
        self._params = params

    def score_fold(self, model: Any, test: np.ndarray) -> float:
        """Return the score of the fitted `model` on the rows at the indices `test`."""
        X, y = indexable(self._given.X, self._given.y)
        params = {
            name: _safe_indexing(a, test) if np.shape(a)[:1] == (len(X),) else a
            for name, a in self._params.items()
        }
        return self._score(model, _safe_indexing(X, test), _safe_indexing(y, test), params)

    def score_predictions(self, predicted: np.ndarray, y: np.ndarray) -> float:
        """Return the score of leave-one-out predictions, which come from no single model."""
        return self._score(_IdentityRegressor(), predicted, y, self._params)

    def _score(self, model: Any, X: Any, y: Any, params: dict[str, Any]) -> float:
        with jax.enable_x64(self._given.is_x64_enabled):
            return float(np.squeeze(self._scorer(model, X, y, **params)))


def check_scorer(scoring: Any) -> Any:
    if not (isinstance(scoring, str) or callable(scoring)):
        raise TypeError(f"scoring must be None, a scorer or its name, but is {scoring!r}.")
    return check_scoring(scoring=scoring)


class _IdentityRegressor(RegressorMixin, BaseEstimator):
    """An identity estimator, which lets a scorer take predictions in place of `X`."""

    def predict(self, X: np.ndarray) -> np.ndarray:
        return X

    decision_function = predict


def _check_weight_support(scorer: Any, folds: bool) -> bool:
    # The wrapper from `make_scorer` takes weights whether or not its metric does.
    parameters = inspect.signature(getattr(scorer, "_score_func", scorer)).parameters
    has_var_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if "sample_weight" in parameters or (has_var_keyword and not folds):
        return True
    warnings.warn(
        f"The scoring {scorer} does not support sample_weight, so the fits are weighted and their "
        "scores are not. To weight the scores, give it a sample_weight parameter.",
        stacklevel=2,
    )
    return False
