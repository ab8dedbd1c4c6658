"""The estimators with a lasso, a sign constraint or a kernel, against scikit-learn's own."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import kernel_ridge, linear_model
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxols.sklearn import ElasticNet, KernelRidge, Lasso, LassoCV, LinearRegression, Ridge

TIGHT_TOLERANCE = {"tol": 1e-14, "max_iter": 10**6}


@pytest.mark.slow
@parametrize_with_checks(
    [Lasso(), ElasticNet(), LassoCV(), KernelRidge(), LinearRegression(positive=True)]
)
def test_passes_the_estimator_checks(estimator, check):
    check(estimator)


def regression(rng, targets=()):
    X = rng.normal(size=(60, 5)) + 2
    y = X[:, :3] @ rng.normal(size=(3, *targets)) + rng.normal(size=(60, *targets))
    return X, y, rng.uniform(0.2, 3, 60)


def assert_models_match(actual, expected, X, names, atol=1e-9):
    actual = pickle.loads(pickle.dumps(actual))
    for name in names:
        assert np.shape(getattr(actual, name)) == np.shape(getattr(expected, name)), name
        assert_allclose(getattr(actual, name), getattr(expected, name), atol=atol, err_msg=name)
    assert_allclose(actual.predict(X), expected.predict(X), atol=10 * atol, strict=True)


@pytest.mark.parametrize("targets", [(), (1,), (3,)], ids=str)
@pytest.mark.parametrize(
    "estimator",
    [
        Lasso(0.1, **TIGHT_TOLERANCE),
        ElasticNet(0.3, l1_ratio=0.2, **TIGHT_TOLERANCE),
        LinearRegression(positive=True),
        Ridge(9, positive=True, **TIGHT_TOLERANCE),
    ],
    ids=lambda model: type(model).__name__,
)
def test_fit_and_partial_fit_match_scikit_learn(rng, estimator, targets):
    X, y, w = regression(rng, targets)
    expected = getattr(linear_model, type(estimator).__name__)(**estimator.get_params()).fit(
        X, y, w
    )
    atol = 1e-6 if isinstance(estimator, Ridge) else 1e-9  # Its solver is L-BFGS.
    assert_models_match(estimator.fit(X, y, w), expected, X, ["coef_", "intercept_"], atol)
    estimator.fit(X[:20], y[:20], w[:20]).partial_fit(X[20:], y[20:], w[20:])
    assert_models_match(estimator, expected, X, ["coef_", "intercept_"], atol)


def test_lasso_cv_matches_scikit_learn(rng):
    X, y, w = regression(rng)
    actual = LassoCV(cv=3).fit(X, y, w)
    max_alpha = np.abs(np.cov(X.T, y, aweights=w, bias=True)[-1, :-1]).max()
    expected = linear_model.LassoCV(
        alphas=max_alpha * np.geomspace(1, 1e-3, 100), cv=3, **TIGHT_TOLERANCE
    )
    names = "coef_", "intercept_", "alpha_", "alphas_", "mse_path_"
    assert_models_match(actual, expected.fit(X, y, w), X, names)


@pytest.mark.parametrize(
    "options",
    [{"kernel": "rbf", "gamma": 0.3}, {"kernel": "poly", "alpha": np.array([0.1, 1, 9])}],
    ids=str,
)
def test_kernel_ridge_matches_scikit_learn(rng, options):
    X, y, w = regression(rng, (3,))
    expected = kernel_ridge.KernelRidge(**options).fit(X, y, w)
    assert_models_match(
        KernelRidge(**options).fit(X, y, w), expected, X[:7] + 0.1, ["dual_coef_", "X_fit_"]
    )
