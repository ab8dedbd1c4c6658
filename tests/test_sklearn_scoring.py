"""How `RidgeCV` holds rows out, and what its scorers are given."""

import exact
import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.metrics import make_scorer, mean_absolute_error
from sklearn.model_selection import LeaveOneOut, TimeSeriesSplit
from test_sklearn import ALPHAS, assert_same_attributes, reference, regression

from jaxols.sklearn import RidgeCV

pytestmark = pytest.mark.slow

MSE = "neg_mean_squared_error"
LINE_X, LINE_Y = np.arange(5.0)[:, None], np.array([1.0, 3, 2, 5, 4])


def predict_leave_one_out(X, y, weights, alpha):
    """Return the exact leave-one-out prediction for each row."""
    train_masks = 1 - np.eye(len(y))
    fits = [exact.solve(X, y, weights=weights * mask, ridge=alpha) for mask in train_masks]
    return np.array([row @ fit.coef + fit.intercept for row, fit in zip(X, fits, strict=True)])


@pytest.mark.parametrize("scoring", [None, MSE])
def test_leave_one_out_keeps_its_digits_where_rows_are_interpolated(scoring):
    X = 1e7 * np.c_[np.diag(LINE_X[:, 0] + 1), LINE_X]
    model = RidgeCV([1e-3], scoring=scoring, store_cv_results=True).fit(X, LINE_Y)
    assert model.best_score_ == pytest.approx(-2.2970717, rel=1e-7)
    expected = predict_leave_one_out(X, LINE_Y, 1, 1e-3)
    assert_allclose(
        model.cv_results_[:, 0], expected if scoring else (expected - LINE_Y) ** 2, 1e-9
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["plain", "units", "offset", "dummy", "equal columns", "wide"])
def test_held_out_predictions_match_exact_refits_even_without_a_penalty(rng, kind, dtype):
    X, y, weights = regression(rng, n=7, p=8 if kind == "wide" else 3)
    X *= np.geomspace(1e-6, 1e6, X.shape[1]) if kind == "units" else 1
    X += 1000 * (kind == "offset")
    X[:, 1] = {"dummy": np.arange(7) == 3, "equal columns": 2 * X[:, 0]}.get(kind, X[:, 1])
    weights[2] = 0
    X, y, weights = (a.astype(dtype) for a in (X, y, weights))
    alphas = [0, 1e-6, 3]
    model = RidgeCV(alphas, scoring=MSE, store_cv_results=True).fit(X, y, weights)
    expected = np.transpose([predict_leave_one_out(X, y, weights, alpha) for alpha in alphas])
    rtol = 1e-5 if dtype == np.float32 else 1e-9
    assert_allclose(model.cv_results_, expected, rtol)
    errors = np.average((expected - y[:, None]) ** 2, 0, weights)
    assert model.best_score_ == pytest.approx(-errors.min(), rel=rtol)


@pytest.mark.parametrize("distance", [1e-6, 1e-9, 1e-12])
@pytest.mark.parametrize("scoring", [None, MSE])
def test_wide_leave_one_out_is_accurate_for_nearly_equal_rows(rng, scoring, distance):
    X, y, _ = regression(rng, n=6, p=7)
    X[3] = X[2] + distance * rng.normal(size=7)
    for alpha in 1e-3, 0.5, 1e6:
        expected = np.mean((predict_leave_one_out(X, y, 1, alpha) - y) ** 2)
        model = RidgeCV([alpha], scoring=scoring).fit(X, y)
        assert model.best_score_ == pytest.approx(-expected, rel=1e-10)


def test_held_out_results_of_more_features_than_padded_rows_are_scikit_learns(rng):
    data = regression(rng, n=40, p=300)
    model = RidgeCV(ALPHAS, scoring=MSE, store_cv_results=True)
    assert_same_attributes(model.fit(*data), reference(model).fit(*data))


def score_with_model_attributes(model, X, y):
    assert model.n_features_in_ == 5 and list(model.feature_names_in_) == list("abcde")
    return model.score(X, y) - np.abs(model.coef_).sum() - np.sum(model.intercept_) * model.alpha


def score_with_dataframe(model, X, y, sample_weight=None):
    assert X.index.equals(y.index)
    errors = np.abs(model.predict(X) - y.to_numpy()).reshape(len(y), -1).sum(1)
    return -errors @ (X["c"] * (1 if sample_weight is None else sample_weight))


def score_with_any_keyword(model, X, y, **options):
    return -mean_absolute_error(y, model.predict(X)) * np.sum(options.get("sample_weight", 1))


def compute_negative_max_error(y, predicted):
    return -np.abs(np.asarray(y) - predicted.reshape(y.shape)).max()


@pytest.mark.filterwarnings("ignore:.*does not support sample_weight")
@pytest.mark.parametrize("weighting", ["none", "equal", "unequal"])
@pytest.mark.parametrize("targets", [(), (2,)], ids=str)
@pytest.mark.parametrize(
    ("cv", "scoring"),
    [
        (3, score_with_model_attributes),
        (3, score_with_dataframe),
        (3, score_with_any_keyword),
        (3, make_scorer(compute_negative_max_error)),
        (None, score_with_any_keyword),
    ],
)
def test_a_scorer_gets_what_scikit_learn_gives_it(rng, cv, scoring, targets, weighting):
    X, y, weights = regression(rng, targets=targets)
    index = rng.permutation(len(X))
    X = pd.DataFrame(X, index, list("abcde"))
    y = (pd.DataFrame if targets else pd.Series)(y, index)
    weights = {"none": None, "equal": np.full(len(X), 2.0), "unequal": weights}[weighting]
    actual = RidgeCV(ALPHAS, cv=cv, scoring=scoring).fit(X, y, weights)
    expected = reference(actual).fit(X, y, weights)
    assert actual.alpha_ == expected.alpha_
    assert actual.best_score_ == pytest.approx(expected.best_score_, rel=1e-9)


@pytest.mark.parametrize("cv", [None, 3])
def test_a_scorer_that_takes_no_weights_is_warned_about(cv):
    weights = np.arange(1.0, 6)
    model = RidgeCV([1.0], cv=cv, scoring=make_scorer(compute_negative_max_error))
    with pytest.warns(UserWarning, match="does not support sample_weight"):
        model.fit(LINE_X, LINE_Y, weights)
    if cv is None:
        expected = compute_negative_max_error(
            LINE_Y, predict_leave_one_out(LINE_X, LINE_Y, weights, 1.0)
        )
        assert model.best_score_ == pytest.approx(expected)


@pytest.mark.parametrize("requested", [False, True])
@pytest.mark.parametrize("cv", [None, 3])
def test_a_scorer_can_decline_weights_through_metadata_routing(rng, cv, requested):
    data = regression(rng)
    with sklearn.config_context(enable_metadata_routing=True):
        scorer = make_scorer(mean_absolute_error, greater_is_better=False)
        model = RidgeCV(ALPHAS, cv=cv, scoring=scorer.set_score_request(sample_weight=requested))
        assert_same_attributes(model.fit(*data), reference(model).fit(*data))


@pytest.mark.parametrize("targets", [(), (1,), (2,)], ids=str)
@pytest.mark.parametrize(
    "cv", [LeaveOneOut(), TimeSeriesSplit(4), [([0], [1, 2]), ([3, 4], [0])]], ids=str
)
def test_a_fold_may_train_or_test_on_one_row(rng, cv, targets):
    data = regression(rng, n=5, p=2, targets=targets)
    model = RidgeCV(ALPHAS, cv=cv, scoring=MSE)
    assert_same_attributes(model.fit(*data), reference(model).fit(*data))


@pytest.mark.filterwarnings("ignore:R\\^2 score is not well-defined")
def test_squared_errors_choose_where_r2_is_undefined():
    alphas = [100, 1, 10]
    with pytest.warns(UserWarning, match="undefined on a fold of one row"):
        model = RidgeCV(alphas, cv=3).fit(LINE_X, LINE_Y)
    expected = linear_model.RidgeCV(alphas, cv=3, scoring=MSE).fit(LINE_X, LINE_Y)
    assert model.alpha_ == expected.alpha_ != alphas[0] and np.isnan(model.best_score_)
    assert_allclose(model.coef_, expected.coef_)


def test_splits_with_nothing_to_fit_are_refused():
    with pytest.raises(ValueError, match="Split 0 of cv trains on no rows"):
        RidgeCV(cv=[([0, 1], [2, 3])]).fit(LINE_X, LINE_Y, [0, 0, 1, 1, 1])
    with pytest.raises(ValueError, match="cv gave no splits"):
        RidgeCV(cv=[]).fit(LINE_X, LINE_Y)
