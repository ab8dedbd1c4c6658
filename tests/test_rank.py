"""Every shape and rank gets the least-norm solution, in the units of the input."""

import functools

import exact
import jax
import numpy as np
import pytest

import jaxols

pytestmark = pytest.mark.slow


@functools.partial(jax.jit, static_argnums=0)
def fit_batch(solver, X, y, weights, ridge):
    return jax.vmap(lambda X, y, w, r: jaxols.fit(X, y, weights=w, ridge=r, solver=solver))(
        X, y, weights, ridge
    )


def generate_designs(rng, n, p):
    """Yield matrices that are exact in floating point, so that their rank is unambiguous."""

    def draw_integers(*shape):
        return rng.integers(-9, 10, shape).astype(float)

    low_rank, constant, dummies, duplicated = (
        draw_integers(n, 2) @ draw_integers(2, p),
        *draw_integers(3, n, p),
    )
    constant[:, 1], constant[:, 2] = 0.125, 0
    dummies[:, :3] = np.eye(3)[np.arange(n) % 3]
    duplicated[1], duplicated[:, 1] = duplicated[0], 2 * duplicated[:, 0]
    for X in (draw_integers(n, p), low_rank, constant, dummies, duplicated, np.zeros((n, p))):
        yield from (X, X + 1024, X * 2.0 ** rng.integers(-12, 12, p))


def generate_problems(rng, n, p):
    for X in generate_designs(rng, n, p):
        weights = rng.integers(0, 4, n) + np.eye(n)[0]
        y, zero_ridge = rng.normal(size=n), np.zeros(p)
        yield X, y, np.ones(n), zero_ridge
        yield X, y, weights, zero_ridge
        yield X, y, weights, zero_ridge + 0.5
        yield X, y, np.ones(n), rng.integers(0, 3, p) * 0.25
        yield X, y, np.eye(n)[1], zero_ridge


@pytest.mark.parametrize(
    ("shape", "solver", "precision"),
    [
        *((shape, jaxols.NormalEquations(), p) for shape in [(9, 6), (5, 8)] for p in ["f4", "f8"]),
        ((5, 8), jaxols.SVD(), "f4"),
        ((7, 6), jaxols.SVD(), "f8"),
    ],
    ids=str,
)
def test_the_answer_has_the_least_norm_and_the_right_rank(rng, shape, solver, precision):
    arrays = [
        np.stack(part).astype(precision)
        for part in zip(*generate_problems(rng, *shape), strict=True)
    ]
    with jax.enable_x64(precision == "f8"):
        fits = jax.device_get(fit_batch(solver, *arrays).check())
    for i, (X, y, weights, ridge) in enumerate(zip(*arrays, strict=True)):
        tolerance = 1e-5 if precision == "f4" else 1e-11
        expected = exact.solve(X, y, weights=weights, ridge=ridge)
        assert fits.rank[i] == expected.rank, i
        error = exact.compute_scaled_error(
            fits.coef[i], fits.intercept[i], expected, X, weights=weights
        )
        assert error < tolerance, i
        unscaled_error = np.linalg.norm(fits.coef[i] - expected.coef)
        assert unscaled_error <= tolerance * np.linalg.norm(expected.coef), i
        np.testing.assert_allclose(
            fits.rss[i], expected.rss, rtol=1e-4, atol=tolerance**2 * expected.tss
        )


def test_a_rounded_sum_of_columns_is_dependent(rng, dtype):
    for n, offset in [(3001, 0), (3001, 1000)]:
        X = (rng.normal(size=(n, 4)) + offset).astype(dtype)
        X[:, 3] = X[:, 0] + X[:, 1] + X[:, 2]
        fit = jaxols.fit(X, 4 * X[:, 0])
        assert fit.rank == 3
        np.testing.assert_allclose(fit.coef, [3, -1, -1, 1], rtol=1e-4)


def test_a_large_wide_fit_interpolates_with_the_least_norm(rng):
    X = np.maximum(rng.normal(size=(70, 300)), 0).astype("f4")
    X[1] = X[0]
    y = rng.normal(size=(70, 2)).astype("f4")
    fit = jaxols.fit(X, y)
    centred = X - X.mean(0, dtype=float)
    np.testing.assert_allclose(fit.coef, np.linalg.pinv(centred, 1e-10) @ y, atol=1e-6)
    assert fit.rank == 68


@pytest.mark.parametrize(
    ("X", "y", "coef", "intercept"),
    [
        (np.zeros((0, 2)), np.zeros(0), [0, 0], 0),
        (np.zeros((3, 0)), [1, 2, 6], [], 3),
        ([[1, 2]], [5], [0, 0], 5),
    ],
    ids=["no rows", "no columns", "one row"],
)
def test_with_nothing_to_explain_the_intercept_is_the_mean(X, y, coef, intercept):
    fit = jaxols.fit(X, y)
    assert (fit.coef.tolist(), fit.intercept, fit.rank) == (coef, intercept, 0)


@pytest.mark.parametrize("scale", [2, 5, 10])
def test_an_ill_conditioned_wide_fit_that_reaches_its_limit_is_ok(rng, x64, scale):
    """Random tanh features collocate u'' = -pi**2 sin(pi x), with u zero at both ends."""
    slopes, offsets = scale * rng.normal(size=300), scale * rng.uniform(-1, 1, 300)
    x = np.linspace(-1, 1, 150)
    features = np.tanh(slopes * x[:, None] + offsets)
    X = np.vstack([-2 * features * (1 - features**2) * slopes**2, features[[0, -1]]])
    y = np.pad(-(np.pi**2) * np.sin(np.pi * x), (0, 2))
    coef = np.asarray(jaxols.fit(X, y, intercept=False).check().coef)
    assert np.linalg.norm(X @ coef - y) < 1e-9 * np.linalg.norm(y)
    np.testing.assert_allclose(features @ coef, np.sin(np.pi * x), atol=1e-3)
