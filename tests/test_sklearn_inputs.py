"""The estimators under scikit-learn's metadata routing, and on badly scaled data."""

import jax.numpy as jnp
import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn import kernel_ridge, linear_model
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from test_sklearn import ALPHAS, regression

from jaxols import sklearn as estimators
from jaxols.sklearn import KernelRidge, Lasso, LassoCV, LinearRegression, RidgeCV

pytestmark = pytest.mark.slow


def test_a_search_routes_weights_with_no_request(rng):
    X, y, weights = regression(rng)
    with sklearn.config_context(enable_metadata_routing=True):
        actual, expected = (
            GridSearchCV(module.Ridge(), {"alpha": ALPHAS}).fit(X, y, sample_weight=weights)
            for module in (estimators, linear_model)
        )
    assert_allclose(actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])


@pytest.mark.parametrize("name", ["RidgeCV", "LassoCV"])
def test_groups_reach_the_splitter(rng, name):
    (X, y, weights), groups = regression(rng), rng.integers(0, 6, 60)
    options = {"alphas": ALPHAS, "cv": GroupKFold(3)} | ({"tol": 1e-12} if "Lasso" in name else {})
    with sklearn.config_context(enable_metadata_routing=True):
        actual, expected = (
            getattr(module, name)(**options).fit(X, y, weights, groups=groups)
            for module in (estimators, linear_model)
        )
    attribute = "best_score_" if name == "RidgeCV" else "mse_path_"
    assert_allclose(getattr(actual, attribute), getattr(expected, attribute), rtol=1e-4)
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        getattr(estimators, name)(**options).fit(X, y, other=groups)


def test_check_input_is_accepted(rng):
    X, y, _ = regression(rng)
    expected = linear_model.Lasso(0.1, tol=1e-12).fit(X, y).coef_
    assert_allclose(Lasso(0.1).fit(X, y, check_input=False).coef_, expected, atol=1e-8)


def test_scorers_and_splitters_keep_the_users_precision(rng):
    dtypes = set()

    class Splitter(KFold):
        def split(self, *args):
            dtypes.add(jnp.zeros(1).dtype)
            return super().split(*args)

    def record_dtype(estimator, X, y):
        dtypes.add(jnp.zeros(1).dtype)
        return 0.0

    for cv in None, Splitter(3):
        RidgeCV(ALPHAS, scoring=record_dtype, cv=cv).fit(*regression(rng)[:2])
    assert dtypes == {np.dtype(np.float32)}


def test_the_grid_of_alphas_follows_tiny_units():
    x = np.arange(10.0)[:, None] * 1e-10
    assert_allclose(LassoCV().fit(x, 2 * x[:, 0]).coef_, 1.998)


@pytest.mark.parametrize("estimator", [LassoCV(alphas=ALPHAS), RidgeCV(ALPHAS)], ids=str)
def test_a_fold_of_zero_weight_is_left_out(rng, estimator):
    X, y, weights = regression(rng)
    weights[:20] = 0
    actual = estimator.set_params(cv=3).fit(X, y, weights).coef_
    assert_allclose(actual, estimator.set_params(cv=2).fit(X[20:], y[20:], weights[20:]).coef_)


def test_batches_of_one_row_keep_a_float64_target():
    model = LinearRegression()
    for i in range(4):
        model.partial_fit(np.float32([[i]]), [1.7e9 + 3 * i])
    assert_allclose(model.coef_, 3)


@pytest.mark.parametrize("case", ["poly", "unlike columns", "offset target"])
def test_kernel_ridge_on_float32_rows_gives_the_float64_fit(rng, case):
    noise = rng.normal(size=(100, 3))
    X = {"poly": noise + 100, "unlike columns": noise * [10, 1, 0] + [20000, 0, 0]}.get(case, noise)
    X, y = np.float32(X), noise[:, 1] + 1.7e9 * (case == "offset target")
    options = {"kernel": "linear" if case == "unlike columns" else "poly", "alpha": 1e-3}
    options["alpha"] = 1e-9 if case == "offset target" else 1.0
    expected = kernel_ridge.KernelRidge(**options).fit(np.float64(X), y).predict(np.float64(X))
    assert_allclose(KernelRidge(**options).fit(X, y).predict(X), expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("gap", [0, 1e9])
def test_an_rbf_kernel_on_timestamps_is_exact(gap):
    x, y = 1.7e9 + 600 * np.arange(20.0) + gap * (np.arange(20) > 9), np.sin(np.arange(20) / 3)
    K = np.exp(-(((x[:, None] - x) / 3600) ** 2))
    model = KernelRidge(kernel="rbf", gamma=1 / 3600**2).fit(x[:, None], y)
    assert_allclose(model.predict(x[:, None]), K @ np.linalg.solve(K + np.eye(20), y), atol=1e-10)
