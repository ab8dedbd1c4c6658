"""Dataframes are matched by label, or refused."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from test_sklearn import ESTIMATORS, regression

from jaxols.sklearn import LinearRegression, Ridge

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names"),
]
EACH_ESTIMATOR = pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)


@pytest.fixture
def frames(rng):
    X, y, weights = regression(rng, targets=(2,))
    return pd.DataFrame(X), pd.DataFrame(y, columns=["u", "v"]), pd.Series(weights)


def reverse_columns(frame):
    return frame.iloc[:, ::-1]


@EACH_ESTIMATOR
@pytest.mark.parametrize("method", ["fit", "partial_fit", "score"])
def test_rows_whose_indexes_differ_are_refused(frames, estimator, method):
    X, y, weights = frames
    call = getattr(clone(estimator).fit(X, y), method)
    for arguments, name, reference_name in [
        ((X, y[::-1]), "y", "X"),
        ((X, y.set_axis(y.index + 1)), "y", "X"),
        ((X, y, weights[::-1]), "sample_weight", "X"),
        ((X.to_numpy(), y, weights[::-1]), "sample_weight", "y"),
    ]:
        message = (
            rf"index of {name} differs from that of {reference_name}.*same index.*{name}\.to_numpy"
        )
        with pytest.raises(ValueError, match=message):
            call(*arguments)


def test_the_remedies_for_differing_indexes_work():
    x, y = pd.DataFrame({"x": range(5)}), pd.Series([1, 3, 2, 5, 4])[::-1]
    assert_allclose(LinearRegression().fit(x, y.loc[x.index]).coef_, [0.8])
    assert_allclose(LinearRegression().fit(x, y.to_numpy()).coef_, [-0.8])
    repeated = [0, 0, 1, 1, 2]
    assert_allclose(
        LinearRegression().fit(x.set_axis(repeated), y.set_axis(repeated)).coef_, [-0.8]
    )


@EACH_ESTIMATOR
@pytest.mark.parametrize("first", ["labelled", "plain"])
def test_numbered_features_and_named_targets_are_matched(frames, estimator, first):
    X, y, _ = frames
    first_batch = (X, y) if first == "labelled" else (X.to_numpy(), y.to_numpy())
    model, expected = (
        clone(estimator).fit(*first_batch).partial_fit(X[:9], y[:9]) for _ in range(2)
    )
    assert_allclose(model.predict(reverse_columns(X)), expected.predict(X))
    assert model.score(reverse_columns(X), reverse_columns(y)) == pytest.approx(
        expected.score(X, y)
    )
    model.partial_fit(reverse_columns(X), reverse_columns(y))
    assert_allclose(model.coef_, expected.partial_fit(X, y).coef_)


def test_columns_that_cannot_be_matched_are_refused(frames):
    X, y, _ = frames
    numbered, named = Ridge().fit(X, y), Ridge().fit(X.add_prefix("x"), y)
    for call, message in [
        (lambda: numbered.predict(X.rename(columns={0: 7})), "labels of X .* has no '0'"),
        (lambda: named.predict(X), "labels of X .* has no 'x0'"),
        (lambda: named.predict(reverse_columns(X.add_prefix("x"))), "same order"),
        (lambda: numbered.score(X, y.rename(columns={"u": "w"})), "labels of y .* has no 'u'"),
        (lambda: numbered.partial_fit(X, y.assign(w=1)), "earlier rows had 2 targets"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_series_of_penalties_is_matched_to_the_targets(frames):
    X, y, _ = frames
    model = Ridge(pd.Series({"v": 100.0, "u": 1.0})).fit(X, y)
    assert_allclose(model.coef_, Ridge([1.0, 100.0]).fit(X, y).coef_)


def test_a_failed_fit_leaves_no_coefficients_under_new_labels(frames):
    X, y, _ = frames
    model = Ridge().fit(X, y).set_params(alpha=-1)
    with pytest.raises(ValueError, match="non-negative"):
        model.fit(reverse_columns(X), y)
    with pytest.raises(NotFittedError):
        model.predict(X)
