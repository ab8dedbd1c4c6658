import exact
import jax
import numpy as np
import pytest

import jaxols
from jaxols import ConjugateGradient, Status

pytestmark = pytest.mark.slow


@jax.jit
def solve(X, y, weights, ridge):
    return jaxols.fit(X, y, weights=weights, ridge=ridge, solver=ConjugateGradient())


def compute_distance(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def test_hard_problems_are_solved_or_reported(rng, x64):
    converged_count = 0
    for i in range(20):
        X, y, options = exact.draw_hard_problem(
            rng, 40, 5, np.float64, weighted=True, penalised=i % 2
        )
        fit = solve(X, y, options["weights"], options.get("ridge", np.zeros(5)))
        if fit.status == Status.OK:
            expected = exact.solve(X, y, **options)
            assert (
                exact.compute_scaled_error(fit.coef, fit.intercept, expected, X, **options) <= 1e-8
            )
            converged_count += 1
    assert converged_count >= 15


@pytest.mark.parametrize("ridge", [0, 1e-5, 2, [0, 0, *[3] * 10], np.arange(1, 13)])
def test_a_wide_fit_has_the_least_norm_in_the_users_units(rng, ridge):
    X = np.float32(rng.normal(size=(6, 12)) * np.geomspace(1, 100, 12) + 50)
    X[5] = X[4]
    y, weights = np.float32(rng.normal(size=6)), np.float32([1, 0, 2, 1, 3, 1])
    ridge = np.full(12, ridge, np.float32)
    fit, expected = solve(X, y, weights, ridge), exact.solve(X, y, weights=weights, ridge=ridge)
    assert fit.status == Status.OK
    assert compute_distance(fit.coef, expected.coef) <= 1e-4
    np.testing.assert_allclose(fit.rss, expected.rss, rtol=1e-4)


def test_a_large_fit_converges_whatever_the_scales_and_holds_no_gram_matrix(rng):
    n, p = 4096, 300
    ones, ridge = np.ones(n, np.float32), np.float32(0)
    lowered = solve.lower(np.zeros((n, p), np.float32), ones, ones, ridge)
    assert f"{p}x{p}" not in lowered.as_text()
    compiled = lowered.compile()
    for cond, max_steps in ((1, 20), (30, 400)):
        X = exact.draw_conditioned_matrix(rng, n, p, cond)
        y = np.float32(X @ rng.normal(size=p) + 0.01 * rng.normal(size=n))
        X = np.float32((X + 100) * np.geomspace(1e-4, 1e4, p))
        centred = X - X.mean(0, dtype=float)
        scale = centred.std(0)
        coef, (rss,), *_ = np.linalg.lstsq(centred / scale, y - y.mean(dtype=float))
        fit = compiled(X, y, ones, ridge)
        assert fit.status == Status.OK
        assert fit.steps <= max_steps
        assert compute_distance(np.asarray(fit.coef) * scale, coef) <= 1e-4
        np.testing.assert_allclose(fit.rss, rss, rtol=1e-3)
