"""float32 inputs on which an estimate of the rounding error can fail."""

import warnings

import exact
import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxols
from jaxols import Moments, Status

pytestmark = pytest.mark.slow


def solve_in_float64(X, y, weights=None, ridge=0.0):
    X, y = X.astype(float), y.astype(float)
    weights = np.ones(len(y)) if weights is None else weights.astype(float)
    mean_x, mean_y = np.average(X, 0, weights), np.average(y, 0, weights)
    rows = np.vstack([(X - mean_x) * weights[:, None] ** 0.5, ridge**0.5 * np.eye(X.shape[1])])
    coef = np.linalg.lstsq(rows, np.pad((y - mean_y) * weights**0.5, (0, X.shape[1])))[0]
    return coef, mean_y - mean_x @ coef


def test_rows_repeated_in_runs(rng):
    X = np.repeat(rng.normal(size=(200, 10, 3)), 100, 1).astype("f4")
    y = X @ np.float32([1, 2, 3])
    y -= y.mean(1, keepdims=True)
    fits = jax.device_get(jax.vmap(jaxols.fit)(X, y).check())
    for rows, target, *actual in zip(X, y, fits.coef, fits.intercept, strict=True):
        assert exact.compute_scaled_error(*actual, solve_in_float64(rows, target), rows) < 2e-7


def test_a_wide_fit_with_a_huge_ridge(rng):
    X, y = np.maximum(rng.normal(size=(12, 40)), 0).astype("f4"), rng.normal(size=12).astype("f4")
    for ridge in np.float32([1e4, 1e8, 1e12]):
        expected = exact.solve(X, y, ridge=ridge).coef
        assert_allclose(
            jaxols.fit(X, y, ridge=ridge).coef, expected, atol=2e-7 * abs(expected).max()
        )


def test_moments_of_sorted_weighted_rows(rng):
    for _ in range(10):
        X = np.sort(rng.lognormal(size=(20_000, 1)), 0) + 0.5 * rng.normal(size=(20_000, 3))
        X, weights = X.astype("f4"), np.sort(rng.lognormal(size=20_000)).astype("f4")
        y = (X.sum(1) + rng.normal(size=20_000)).astype("f4")
        fit = Moments.of(X, y, weights).fit()
        expected = solve_in_float64(X, y, weights)
        assert (
            exact.compute_scaled_error(fit.coef, fit.intercept, expected, X, weights=weights) < 2e-7
        )


@pytest.fixture
def noisy(rng):
    X = rng.normal(size=(500, 2)).astype("f4")
    return X, (X @ [1, 2] + 0.65 * rng.normal(size=500)).astype("f4")


def test_huge_targets_and_weights_do_not_affect_r2(noisy):
    X, y = noisy
    expected = exact.solve(X, y)
    for weight in np.float32([5e10, 1e30]):
        fit = jaxols.fit(X, y * np.float32(1e9), weights=np.full(500, weight))
        assert_allclose(fit.r2, 1 - expected.rss / expected.tss, rtol=1e-6)
        assert_allclose(fit.rss, expected.rss * 5e28 if weight < 1e11 else np.inf, rtol=1e-6)


@pytest.mark.parametrize("shape", [(500, 2), (12, 40)], ids=["tall", "wide"])
def test_the_gradient_of_rss_scales_with_the_weights(rng, shape):
    X, y = rng.normal(size=shape).astype("f4"), rng.normal(size=shape[0]).astype("f4")
    weights = rng.uniform(0.5, 2, len(y)).astype("f4")

    @jax.jit
    @jax.grad
    def compute_rss_gradient(y, unit):
        return jaxols.fit(X, y, weights=weights * unit, ridge=30 * unit).rss

    sqrt_weights = weights[:, None] ** 0.5
    centring = np.eye(len(y)) - weights / weights.sum(dtype=float)
    A = sqrt_weights * (centring @ X)
    residual = (np.eye(len(y)) - A @ np.linalg.solve(A.T @ A + 30 * np.eye(shape[1]), A.T)) @ (
        sqrt_weights * centring
    )
    expected = 2 * residual.T @ residual @ y
    for unit in np.float32([1, 1e-22, 1e18]):
        assert_allclose(
            np.asarray(compute_rss_gradient(y, unit), float) / unit, expected, atol=1e-5
        )


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("row", [0, 37])
@pytest.mark.parametrize(("size", "weight"), [(1, 1e16), (9_999_999, 1), (1e9, 1), (1, 1e30)])
def test_one_dominant_row_is_fitted_accurately_or_reported(rng, intercept, row, size, weight):
    X, weights = rng.normal(size=(100, 3)).astype("f4"), np.ones(100, "f4")
    y = (X @ [1, 2, 3] + rng.normal(size=100)).astype("f4")
    X[row], weights[row] = size if size > 1 else X[row], weight
    options = {"weights": weights, "intercept": intercept}
    with warnings.catch_warnings(action="ignore", category=jaxols.FitWarning):
        fit = jaxols.fit(X, y, **options)
    if fit.status != Status.INACCURATE:
        assert fit.rank == 3
        assert_allclose(fit.coef, exact.solve(X, y, **options).coef, rtol=1e-5)
    assert fit.status == Status.OK or (size, weight) != (9_999_999, 1)


def test_newey_west_keeps_five_digits_on_lognormal_columns(rng):
    X = np.exp(2 * rng.normal(size=(50_000, 1)) + rng.normal(size=(50_000, 4))).astype("f4")
    y = (X.sum(1) + 3 * rng.normal(size=len(X))).astype("f4")
    model = sm.OLS(y.astype(float), sm.add_constant(X.astype(float)))
    expected = model.fit(cov_type="HAC", cov_kwds={"maxlags": 10, "use_correction": True}).bse
    assert_allclose(jaxols.infer(X, y, cov=jaxols.NeweyWest(10)).stderr, expected, rtol=1e-5)


def test_a_few_huge_clusters_of_binary_outcomes_keep_five_digits(rng):
    x, y = (rng.random((2, 4_000_000)) < 0.3).astype("f4")
    clusters = rng.integers(10, size=len(x))
    model = sm.OLS(y.astype(float), sm.add_constant(x.astype(float)))
    expected = model.fit(cov_type="cluster", cov_kwds={"groups": clusters}).bse
    assert_allclose(jaxols.infer(x, y, cov=jaxols.Cluster(clusters)).stderr, expected, rtol=1e-5)


@pytest.mark.parametrize("trouble", ["outlier", "collinear"])
def test_held_out_errors_keep_five_digits(rng, trouble):
    X = exact.draw_conditioned_matrix(rng, 200, 5, 1e5 if trouble == "collinear" else 3)
    X[7] *= 1e4 if trouble == "outlier" else 1
    X, y = X.astype("f4"), (X.sum(1) + 0.01 * rng.normal(size=200)).astype("f4")
    ridges, folds = np.float32([0, 1e-6, 1]), np.arange(200) // 40
    expected = np.zeros(3)
    for fold, j in np.ndindex(5, 3):
        coef, intercept = solve_in_float64(
            X[folds != fold], y[folds != fold], ridge=float(ridges[j])
        )
        expected[j] += ((y - X @ coef - intercept)[folds == fold] ** 2).sum() / 200
    assert_allclose(jaxols.ridge_path(X, y, ridges, folds=5).cv_error, expected, rtol=1e-5)


def test_decay_to_underflow_gives_zeros_or_a_status_and_new_rows_restore_the_fit(noisy):
    X = noisy[0] * np.float32([1, 1e-3])
    y = X @ np.float32([1, 2000])

    def decay_and_fit(moments, _):
        moments = moments.decay(0.98).merge(Moments.of(0 * X[:1], 0 * y[:1]))
        return moments, moments.fit()

    final_moments, fits = jax.jit(lambda m: jax.lax.scan(decay_and_fit, m, length=12_000))(
        Moments.of(X, y)
    )
    coef = np.asarray(fits.coef)
    is_accurate, is_zero = (abs(coef / [1, 2000] - 1) < 1e-4).all(1), (coef == 0).all(1)
    assert (is_accurate | is_zero | (np.asarray(fits.status) == Status.INACCURATE)).all()
    assert is_accurate[:5000].all() and not fits.status[:5000].any()
    assert_allclose(final_moments.merge(Moments.of(X, y)).fit().check().coef, [1, 2000], rtol=1e-5)
