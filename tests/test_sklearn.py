import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxols import _adapters
from jaxols.sklearn import LinearRegression, Ridge, RidgeCV

ALPHAS = [0.01, 3.0, 300.0]
ESTIMATORS = [LinearRegression(), Ridge(), RidgeCV()]


def regression(rng, n=60, p=5, targets=()):
    X = rng.normal(size=(n, p)) + 2
    signal = X @ rng.normal(size=(p, *targets)) * np.geomspace(1, 0.01, *targets or [1])
    return X, signal + rng.normal(size=signal.shape) + 1, rng.uniform(0.2, 3, n)


def assert_same_attributes(model, reference_model):
    for name in vars(reference_model).keys() - {"n_iter_", "solver_"}:
        if name.endswith("_"):
            actual, expected = getattr(model, name), getattr(reference_model, name)
            assert np.shape(actual) == np.shape(expected), name
            assert actual == pytest.approx(expected, rel=1e-8, abs=1e-10), name


def reference(estimator):
    return getattr(linear_model, type(estimator).__name__)(**estimator.get_params())


@pytest.mark.slow
@parametrize_with_checks(ESTIMATORS)
def test_passes_the_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("targets", [(), (1,), (3,)], ids=str)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "estimator",
    [
        LinearRegression(),
        LinearRegression(fit_intercept=False),
        Ridge(3.0),
        Ridge(3.0, fit_intercept=False),
        RidgeCV(ALPHAS, store_cv_results=True),
        RidgeCV(ALPHAS, scoring="neg_mean_absolute_error", store_cv_results=True),
        RidgeCV(ALPHAS, cv=4),
        RidgeCV(ALPHAS, cv=ShuffleSplit(3, random_state=0), scoring="neg_mean_squared_error"),
    ],
    ids=repr,
)
def test_attributes_and_predictions_are_scikit_learns(rng, estimator, weighted, targets):
    X, y, weights = regression(rng, targets=targets)
    weights = weights if weighted else None
    actual, expected = clone(estimator).fit(X, y, weights), reference(estimator).fit(X, y, weights)
    assert_same_attributes(actual, expected)
    assert_allclose(actual.predict(X), expected.predict(X), rtol=1e-8, strict=True)


@pytest.mark.parametrize(
    "estimator",
    [
        Ridge(np.array(ALPHAS)),
        RidgeCV(ALPHAS, alpha_per_target=True),
        RidgeCV(ALPHAS, scoring="r2", alpha_per_target=True),
    ],
    ids=["given", "chosen", "scored"],
)
def test_each_target_can_have_its_own_alpha(rng, estimator):
    data = regression(rng, targets=(3,))
    assert_same_attributes(clone(estimator).fit(*data), reference(estimator).fit(*data))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_results_are_numpy_arrays_of_the_inputs_dtype(rng, estimator, dtype):
    X, y, _ = regression(rng)
    model = clone(estimator).fit(X.astype(dtype), y)
    for array in model.coef_, model.predict(X.astype(dtype)):
        assert type(array) is np.ndarray and array.dtype == dtype
    assert model.intercept_.dtype == dtype and not jax.config.jax_enable_x64


def test_timestamps_are_fitted_correctly():
    x, y = np.arange(5)[:, None], np.array([1, 3, 2, 5, 4])
    assert LinearRegression().fit(x + 1_700_000_000, y).coef_ == pytest.approx([0.8], rel=1e-13)
    model = LinearRegression().fit(x.astype(np.float32), y + 1_700_000_000)
    assert model.coef_ == pytest.approx([0.8], rel=1e-13)


def test_dependent_columns_get_the_least_norm():
    v = np.array([1.0, 2.0, 3.0])
    model = LinearRegression(fit_intercept=False).fit(np.c_[v, 2 * v], 5 * v)
    assert_allclose(model.coef_, [1, 2])
    assert model.rank_ == 1
    assert_allclose(model.singular_, [70**0.5, 0])


@pytest.mark.parametrize("first", ["fit", "partial_fit"])
@pytest.mark.parametrize("estimator", [LinearRegression(), Ridge(3.0)], ids=repr)
def test_batches_give_the_fit_to_all_rows_even_through_a_pickle(rng, estimator, first):
    X, y, weights = regression(rng, targets=(2,))
    model = getattr(clone(estimator), first)(X[:2], y[:2], weights[:2])
    for batch in np.split(np.arange(2, 60), [1, 30]):
        model = pickle.loads(pickle.dumps(model)).partial_fit(X[batch], y[batch], weights[batch])
    assert_same_attributes(model, reference(estimator).fit(X, y, weights))


def test_fit_forgets_earlier_batches(rng):
    X, y, _ = regression(rng)
    model = Ridge().partial_fit(X[:, :2], -y).fit(X, y)
    assert_same_attributes(model, linear_model.Ridge().fit(X, y))


def test_ridge_cv_scores_each_batch_before_learning_it(rng):
    X, y, _ = regression(rng)
    model = RidgeCV(ALPHAS).partial_fit(X[:20], y[:20]).partial_fit(X[20:], y[20:])
    first_errors = (
        linear_model.RidgeCV(ALPHAS, store_cv_results=True).fit(X[:20], y[:20]).cv_results_
    )
    later_residuals = [
        linear_model.Ridge(a).fit(X[:20], y[:20]).predict(X[20:]) - y[20:] for a in ALPHAS
    ]
    errors = np.concatenate([first_errors, np.square(later_residuals).T]).mean(0)
    assert model.alpha_ == ALPHAS[errors.argmin()]
    assert model.best_score_ == pytest.approx(-errors.min())
    assert_allclose(model.coef_, linear_model.Ridge(model.alpha_).fit(X, y).coef_)


def test_many_features_are_fitted_without_keeping_a_summary(rng):
    X, y, weights = regression(rng, n=40, p=300)
    model = LinearRegression().fit(X, y, weights)
    assert_same_attributes(model, linear_model.LinearRegression().fit(X, y, weights))
    assert len(pickle.dumps(model)) < X.nbytes / 10
    with pytest.raises(ValueError, match="Use partial_fit for the first batch too"):
        model.partial_fit(X, y)


def test_works_in_a_grid_search_over_a_pipeline_of_dataframes(rng):
    X, y, _ = regression(rng)
    X = pd.DataFrame(X, columns=list("abcde"))

    def run_search(ridge):
        pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), ridge)
        return GridSearchCV(pipeline, {"ridge__alpha": ALPHAS}, cv=7).fit(X, y)

    actual, expected = run_search(Ridge()), run_search(linear_model.Ridge())
    assert_allclose(actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])
    assert_array_equal(actual.best_estimator_[-1].feature_names_in_, X.columns)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (Ridge(-1), "alpha must be finite and non-negative"),
        (Ridge("1"), "alpha must be a number"),
        (Ridge([1, 2]), "one for each of the 1 targets"),
        (RidgeCV([]), "alphas must be a number or a list"),
        (RidgeCV(cv=3, alpha_per_target=True), "need cv=None"),
    ],
    ids=repr,
)
def test_unsupported_settings_are_refused(rng, estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(*regression(rng))


def test_bad_data_is_refused(rng):
    X, y, weights = regression(rng)
    with pytest.raises(TypeError, match="X is sparse"):
        Ridge().fit(scipy.sparse.csr_array(X), y)
    with pytest.raises(ValueError, match="Negative values"):
        Ridge().fit(X, y, -weights)
    with pytest.raises(ValueError, match="earlier rows had 1 targets"):
        Ridge().fit(X, y).partial_fit(X, np.c_[y, y])


def test_padding_leaves_few_shapes_and_wastes_little_on_large_data():
    counts = np.arange(1, 3_000_000, 997)
    rounded = np.array([_adapters.round_up_row_count(int(n), 32) for n in counts])
    assert np.all(rounded >= counts) and len(set(rounded)) < 60
    assert np.all((rounded <= 1.125 * counts) | (rounded <= 2**16))


def test_a_missing_extra_says_how_to_install_it():
    message = r"pip install 'jaxols\[plot\]'"
    with pytest.raises(ImportError, match=message), _adapters.require_extra("plot"):
        raise ModuleNotFoundError(name="matplotlib")
