"""A penalty for each of many targets."""

import exact
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model

import jaxols
from jaxols.sklearn import Ridge, RidgeCV

pytestmark = pytest.mark.slow

TARGETS = 24


def fit_in_batches(model, X, y, weights):
    for rows in np.array_split(np.arange(len(X)), 2):
        model.partial_fit(X[rows], y[rows], weights[rows])
    return model


FIT_METHODS = pytest.mark.parametrize(
    "learn", [Ridge.fit, fit_in_batches], ids=["fit", "partial_fit"]
)


@pytest.fixture
def solved(monkeypatch):
    """The number of (target, penalty) pairs that each call into the core library solves."""
    counts = []

    def patch_with_counter(owner, name, get_pairs):
        function = getattr(owner, name)

        def call_and_count(*args, **options):
            result = function(*args, **options)
            # A traced call may run once for each target.
            run_count = TARGETS if isinstance(result.status, jax.core.Tracer) else 1
            counts.append(run_count * get_pairs(result).size)
            return result

        monkeypatch.setattr(owner, name, call_and_count)

    patch_with_counter(jaxols, "fit", lambda fit: fit.intercept)
    patch_with_counter(jaxols.Moments, "fit", lambda fit: fit.intercept)
    patch_with_counter(jaxols, "ridge_path", lambda path: path.cv_error)
    return counts


@FIT_METHODS
@pytest.mark.parametrize("features", [4, 300])
def test_each_target_is_solved_once_for_each_batch(rng, solved, features, learn):
    X, y = rng.normal(size=(40, features)), rng.normal(size=(40, TARGETS))
    alpha, weights = rng.permutation(np.geomspace(0.1, 1e4, TARGETS)), rng.uniform(0.5, 2, 40)
    actual = learn(Ridge(alpha), X, y, weights)
    expected = linear_model.Ridge(alpha).fit(X, y, weights)
    assert sum(solved) <= 2 * TARGETS
    assert_allclose(actual.coef_, expected.coef_, rtol=1e-8, atol=1e-13, strict=True)
    assert_allclose(actual.intercept_, expected.intercept_, rtol=1e-8, strict=True)


def test_chosen_penalties_are_not_refitted_one_at_a_time(rng, solved):
    X, noise = rng.normal(size=(40, 4)), np.geomspace(0.01, 3, TARGETS)
    y = X @ rng.normal(size=(4, TARGETS)) + rng.normal(size=(40, TARGETS)) * noise
    options = {"alphas": np.geomspace(1e-4, 100, 20), "scoring": "r2", "alpha_per_target": True}
    actual, expected = RidgeCV(**options).fit(X, y), linear_model.RidgeCV(**options).fit(X, y)
    assert len(set(actual.alpha_)) > 8 and sum(solved) <= 2 * TARGETS
    assert_allclose(actual.coef_, expected.coef_, rtol=1e-8)


@FIT_METHODS
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["moderate", "collinear", "units", "offset", "equal columns"])
def test_each_target_has_the_accuracy_of_fit(rng, kind, dtype, learn):
    X = exact.draw_conditioned_matrix(rng, 40, 4, {"moderate": 200, "collinear": 1e4}.get(kind, 10))
    y = X @ rng.normal(size=(4, TARGETS)) + 0.1 * rng.normal(size=(40, TARGETS))
    X = X * (np.geomspace(1e-6, 1e6, 4) if kind == "units" else 1) + 1000 * (kind == "offset")
    if kind == "equal columns":
        X[:, 1] = 2 * X[:, 0]
    X, y, weights = (a.astype(dtype) for a in (X, y, rng.integers(1, 5, 40) / 2))
    alpha = np.append(0, np.geomspace(1e-12, 1e9, TARGETS - 1))
    model = learn(Ridge(alpha), X, y, weights)
    assert model.coef_.dtype == model.intercept_.dtype == dtype
    for j in range(0, TARGETS, 2):
        options = {"weights": weights, "ridge": alpha[j]}
        expected = exact.solve(X, y[:, j], **options)
        tolerance = 1e-5 if dtype == np.float32 else 1e-12
        if kind == "collinear":
            qr_params = exact.solve_by_qr(X, y[:, j], **options)
            tolerance = max(tolerance, 2 * exact.compute_scaled_error(*qr_params, expected, X))
        assert (
            exact.compute_scaled_error(model.coef_[j], model.intercept_[j], expected, X) < tolerance
        ), j
