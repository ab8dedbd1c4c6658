"""Non-negative and bounded fits on columns that a Gram matrix cannot resolve."""

import os

import data_generators
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from optimum import Task
from scipy.optimize import nnls

import jaxols
from jaxols import Status

pytestmark = pytest.mark.slow

DRAWS = int(os.environ.get("JAXOLS_DRAWS", "4"))


@jax.jit
def fit_bounded(X, y, upper):
    return jaxols.fit(X, y, intercept=False, bounds=(0, upper))


def draw_mixture(rng, kind, shape, noise, dtype):
    X = kind(rng, *shape).astype(dtype)
    coef = rng.random(shape[1]) * (rng.random(shape[1]) < rng.choice([0.1, 0.5, 1]))
    coef[3] = 1
    return X, (X @ coef + noise * rng.normal(size=len(X))).astype(dtype)


def test_a_column_below_the_rank_tolerance_still_enters_the_active_set():
    X = np.float32(np.exp(-np.arange(8)[:, None] / [3.1, 4.5, 6.3, 9, 12.9, 18.3]))
    y = np.float32([7, 6.1337, 5.4166, 4.8165, 4.3094, 3.8765, 3.5038, 3.18])
    # Rows of zeros change nothing, and the bounds fix the padding coefficients at zero.
    padded = np.pad(X, ((0, 92), (0, 34))), np.pad(y, (0, 92))
    fit = fit_bounded(*padded, np.float32([np.inf] * 6 + [0] * 34)).check()
    assert_allclose(fit.coef[:6], [1.083, 0.404, 1.533, 0, 2.358, 1.621], atol=1e-3)


@pytest.mark.parametrize("shape", [(100, 40), (30, 80)], ids=["tall", "wide"])
@pytest.mark.parametrize("kind", data_generators.DICTIONARIES, ids=lambda kind: kind.__name__)
def test_dictionaries_are_fitted_as_well_as_by_scipy(rng, dtype, kind, shape):
    for noise in [1e-2, 1e-5, 1e-8, 0] * DRAWS:
        X, y = draw_mixture(rng, kind, shape, noise, dtype)
        expected, expected_norm = nnls(np.float64(X), np.float64(y), maxiter=10**5)
        coef = np.float64(fit_bounded(X, y, np.full(shape[1], np.inf, dtype)).check().coef)
        tolerance = (1e-7 if dtype == np.float32 else 1e-11) * np.linalg.norm(y)
        assert np.linalg.norm(X @ coef - y) <= expected_norm + tolerance
        if noise >= 1e-5 and len(X) > len(coef):  # The optimum is then well determined.
            assert np.linalg.norm(coef - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", data_generators.DICTIONARIES, ids=lambda kind: kind.__name__)
def test_upper_bounds_on_a_dictionary_are_optimal(rng, dtype, kind):
    for _ in range(DRAWS):
        X, y = draw_mixture(rng, kind, (100, 40), 1e-5, dtype)
        coef = np.float64(fit_bounded(X, y, np.full(40, 0.75, dtype)).check().coef)
        # With the columns at the upper bound subtracted from `y`, the problem is NNLS.
        is_upper, columns = coef == 0.75, np.float64(X)
        remainder = y - 0.75 * columns[:, is_upper].sum(1)
        expected = nnls(columns[:, ~is_upper], remainder)[0]
        assert_allclose(coef[~is_upper], expected, atol=1e-5)
        gradient = columns[:, is_upper].T @ (remainder - columns[:, ~is_upper] @ expected)
        assert gradient.min(initial=0) > -1e-12


def test_a_dependence_that_is_only_rounding_makes_no_huge_coefficients(rng):
    X = np.float32(data_generators.layer_normalised(rng, 100, 40))
    y = np.float32(X @ rng.random(40) + rng.normal(size=100))
    fit = fit_bounded(X, y, np.full(40, np.inf, np.float32)).check()
    assert fit.rank == 39 and fit.coef.max() < 100
    assert_allclose(((y - fit.predict(X)) ** 2).sum(), fit.rss, rtol=1e-4)


def test_float64_moments_resolve_a_dictionary(rng, x64):
    X, y = draw_mixture(rng, data_generators.decays, (100, 40), 1e-5, np.float64)
    fit = jaxols.Moments.of(X, y).fit(intercept=False, bounds=(0, None)).check()
    assert_allclose(fit.coef, nnls(X, y)[0], atol=1e-6)


def test_outlier_columns_in_a_dense_wide_fit_converge(rng, x64):
    fit = jax.jit(lambda X, y: jaxols.fit(X, y, ridge=1e-3, bounds=(0, None)))
    for size in [1e3, 1e6, 1e8, 1e10] * 3:
        X, y = rng.normal(size=(60, 600)), rng.normal(size=60)
        X[2, :2] = size
        y[2] = 3
        rows = np.vstack([X - X.mean(0), 1e-3**0.5 * np.eye(600)])
        norms = np.linalg.norm(rows, axis=0)
        expected = nnls(rows / norms, np.pad(y - y.mean(), (0, 600)))[0]
        assert_allclose(fit(X, y).check().coef * norms, expected, atol=1e-5 * expected.max())


def test_tight_bounds_on_many_columns_take_few_passes(rng):
    p = 20_000
    fit = jax.jit(lambda X, y: jaxols.fit(X, y, bounds=(-0.5 / p, 0.5 / p)))
    for kind in data_generators.gaussian, data_generators.random_walks, data_generators.one_factor:
        X, y = np.float32(kind(rng, 40, p)), np.float32(rng.normal(size=40))
        result = fit(X, y)
        assert result.status == Status.OK and result.steps < 48
        coef, centred = np.asarray(result.coef), X - X.mean(0, np.float64)
        gradient, is_free = centred.T @ (y - centred @ coef), np.abs(coef) < np.float32(0.5 / p)
        assert is_free.sum() < 40 and np.abs(gradient[is_free]).max(initial=0) < 1e-5
        assert_array_equal(np.sign(gradient[~is_free]), np.sign(coef[~is_free]))


def test_an_infinite_lasso_zeroes_a_coefficient_and_bounds_may_be_one_array(rng):
    X = np.float32(rng.normal(size=(20, 2)))
    y = np.float32(X @ [2, 3] + rng.normal(size=20))
    bounds = np.float32([[-9, -9], [1, 9]])
    fit = jaxols.fit(X, y, lasso=[0, np.inf], bounds=bounds)
    task = Task(X[:, :1], y, np.ones(20), *np.float32([[0], [0], [-9], [1]]))
    assert fit.coef[1] == 0 and max(task.errors(np.asarray(fit.coef[:1]))) < 1e-6
    objective = jaxols.squared_error(fit.coef, X, y, intercept=fit.intercept, lasso=[0, np.inf])
    assert_allclose(objective, fit.rss, rtol=1e-5)
