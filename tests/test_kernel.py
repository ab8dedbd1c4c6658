"""Fits from a matrix of inner products, against the bordered equations and against `fit`."""

import pickle

import exact
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxols
from jaxols import Status

pytestmark = pytest.mark.slow

RIDGES = np.array([1, 2.0**-8, 64])


def compute_rbf_kernel(a, b, length=1.0, xp=np):
    return xp.exp(-((a[:, None] - b[None]) ** 2).sum(-1) / 2 / length**2)


def draw(rng, n, dtype):
    x = rng.normal(size=(n, 3))
    y = np.sin(2 * x[:, :2]) + 0.1 * rng.normal(size=(n, 2)) + 5
    return [a.astype(dtype) for a in (compute_rbf_kernel(x, x), y, rng.choice([0, 0.5, 1, 4], n))]


def solve_bordered(K, y, w, ridge):
    K, y, w = (np.float64(a) for a in (K, y, w))
    mask, coef = w > 0, np.zeros_like(y)
    ones = np.ones((mask.sum(), 1))
    bordered = np.block([[K[mask][:, mask] + np.diag(ridge / w[mask]), ones], [ones.T, 0]])
    solution = np.linalg.solve(bordered, np.vstack([y[mask], 0 * y[:1]]))
    coef[mask] = solution[:-1]
    return coef, solution[-1]


def held_out(K, y, w, ridge, folds):
    total = 0
    for fold in np.unique(folds):
        coef, intercept = solve_bordered(K, y, w * (folds != fold), ridge)
        total += (w * (folds == fold)) @ (y - K @ coef - intercept) ** 2
    return total / w.sum()


@pytest.mark.parametrize("n", [20, 531])
def test_a_fit_solves_the_bordered_equations_and_ignores_rows_of_no_weight(rng, dtype, n):
    K, y, w = draw(rng, n, dtype)
    masked_K = np.where(np.outer(w, w) > 0, K, np.nan)
    rtol = 1e-6 if dtype == np.float32 else 1e-11
    for ridge in RIDGES:
        actual = jaxols.fit_kernel(masked_K, y, ridge=ridge, weights=w)
        coef, intercept = solve_bordered(K, y, w, ridge)
        assert np.linalg.norm(actual.coef - coef.astype(dtype)) < rtol * np.linalg.norm(coef)
        assert_allclose(actual.intercept, intercept, rtol=rtol)
        assert_allclose(actual.rss, w @ (y - K @ coef - intercept) ** 2, rtol=rtol)


@pytest.mark.parametrize("p", [3, 18, 40])
@pytest.mark.parametrize("ridge", [0.0, 0.5])
def test_a_linear_kernel_predicts_as_fit_does_at_any_rank(rng, dtype, p, ridge):
    X, new = rng.normal(size=(2, 20, p)).astype(dtype)
    y, w = draw(rng, 20, dtype)[1], rng.choice([0.5, 2], 20).astype(dtype)
    actual = jaxols.fit_kernel(X @ X.T, y, ridge=np.float64(ridge), weights=w)
    expected = exact.solve(X, y[:, 0], weights=w, ridge=ridge)
    atol = 1e-3 if dtype == np.float32 else 1e-11
    assert_allclose(
        actual.predict(new @ X.T)[:, 0], new @ expected.coef + expected.intercept, atol=atol
    )
    assert_allclose(actual.rss[0], expected.rss, atol=atol)
    assert actual.rank == (20 if ridge else min(p, 19))


@pytest.mark.parametrize("folds", [None, np.arange(20) % 3], ids=["leave one out", "folds"])
def test_a_path_matches_refits(rng, dtype, folds):
    K, y, w = draw(rng, 20, dtype)
    path = pickle.loads(pickle.dumps(jaxols.kernel_path(K, y, RIDGES, weights=w, folds=folds)))
    rtol, labels = 1e-5 if dtype == np.float32 else 1e-11, np.arange(20) if folds is None else folds
    for ridge, error, coef in zip(RIDGES, path.cv_error, path.coef, strict=True):
        assert_allclose(error, held_out(K, y, w, ridge, labels), rtol=rtol)
        assert_allclose(coef, solve_bordered(K, y, w, ridge)[0], atol=rtol * np.abs(coef).max())
    coef, intercept = solve_bordered(K, y, w, float(path.best_ridge()))
    assert_allclose(path.best().predict(K), K @ coef + intercept, rtol=rtol)
    assert_allclose(path.best().rss, w @ (y - K @ coef - intercept) ** 2, rtol=rtol)


def test_a_singular_kernel_leaves_one_out_with_no_ridge(rng):
    X, (_, y, _) = np.float32(rng.normal(size=(20, 3))), draw(rng, 20, np.float32)
    path = jaxols.kernel_path(X @ X.T, y, np.array([0.0, 1, 2]), weights=np.ones(20, "f4"))
    A = np.column_stack([np.ones(20), X])
    hat = A @ np.linalg.pinv(A)
    assert_allclose(
        path.cv_error[0], (((y - hat @ y).T / (1 - hat.diagonal())) ** 2).mean(1), rtol=1e-4
    )


def test_each_target_may_have_its_own_ridge(rng):
    K, y, w = draw(rng, 20, np.float32)
    actual = jaxols.fit_kernel(K, y, ridge=[[0.1, 3]], weights=w)
    for j, ridge in enumerate([0.1, 3]):
        assert_allclose(actual.coef[:, j], solve_bordered(K, y, w, ridge)[0][:, j], atol=1e-5)


@pytest.mark.parametrize("work", ["fit", "leave one out", "folds"])
def test_gradients_match_differences_of_refits(rng, work):
    x, (_, y, w) = np.float32(rng.normal(size=(20, 2))), draw(rng, 20, np.float32)
    labels = np.arange(20) % (3 if work == "folds" else 20)

    def compute_actual(x, y, w, ridge):
        if work == "fit":
            fit = jaxols.fit_kernel(compute_rbf_kernel(x, x, xp=jnp), y, ridge=ridge, weights=w)
            return jnp.sin(fit.coef).sum() + fit.intercept.sum() + fit.rss.sum()
        folds = labels if work == "folds" else None
        path = jaxols.kernel_path(
            compute_rbf_kernel(x, x, xp=jnp), y, ridge[None], weights=w, folds=folds
        )
        return jnp.sin(path.coef).sum() + path.intercept.sum() + path.cv_error.sum()

    def compute_expected(x, y, w, ridge):
        K = compute_rbf_kernel(x, x)
        coef, intercept = solve_bordered(K, y, w, ridge)
        errors = (
            w @ (y - K @ coef - intercept) ** 2
            if work == "fit"
            else held_out(K, y, w, ridge, labels)
        )
        return np.sin(coef).sum() + intercept.sum() + errors.sum()

    point = x, y, w, np.float32(0.3)
    for i, gradient in enumerate(jax.jit(jax.grad(compute_actual, (0, 1, 2, 3)))(*point)):
        step = 1e-6 * rng.normal(size=gradient.shape) * (point[i] != 0)
        point64 = [*map(np.float64, point)]
        f_plus, f_minus = (
            compute_expected(*point64[:i], point64[i] + d, *point64[i + 1 :]) for d in (step, -step)
        )
        assert abs(np.vdot(gradient, step) - (f_plus - f_minus) / 2) < 2e-10 * np.linalg.norm(
            gradient
        )


def test_an_invalid_kernel_matrix_is_refused_unless_it_is_valid_up_to_rounding(rng):
    K, y, _ = draw(rng, 20, np.float32)
    w, noise = np.ones(20, "f4"), np.float32(rng.normal(size=(20, 20)))
    low_rank = noise[:, :2] @ noise[:, :2].T
    matrices = [
        low_rank * (1 + 1e-6 * noise),
        0 * K,
        K + 0.01 * noise,
        low_rank - 0.05 * K,
        K * np.nan,
    ]
    fits = jax.vmap(lambda K: jaxols.fit_kernel(K, y, ridge=1.0))(np.stack(matrices))
    assert fits.status.tolist() == [Status.OK] * 2 + [Status.INVALID_INPUT] * 3
    assert np.isnan(fits.coef[2:]).all()
    messages = (
        "not symmetric: K",
        "not positive semidefinite",
        r"K\[0, 0\] is nan",
        "must be square",
    )
    for invalid_matrix, message in zip([*matrices[2:], K[:, :3]], messages, strict=True):
        with pytest.raises(ValueError, match=message):
            jaxols.fit_kernel(invalid_matrix, y, ridge=RIDGES[0], weights=w)
        with pytest.raises(ValueError, match=message):
            jaxols.kernel_path(invalid_matrix, y, RIDGES, weights=w)


def test_a_labelled_kernel_is_matched_to_its_own_rows(rng):
    K, y, w = draw(rng, 20, np.float32)
    frame = pd.DataFrame(K).iloc[:, ::-1]
    actual = jaxols.fit_kernel(frame, y, ridge=RIDGES[0], weights=w)
    coef, intercept = solve_bordered(K, y, w, 1)
    assert_allclose(actual.predict(frame), K @ coef + intercept, rtol=1e-5)


@pytest.mark.parametrize("ridge", [5e-4, 0.05, 5.0])
def test_the_score_of_the_rounded_coefficients_matches_r2(rng, ridge):
    X = np.float32(rng.poisson(20, (200, 8)))
    K, y = X @ X.T, np.float32(X @ rng.normal(size=8) + 3 * rng.normal(size=200))
    fit, path = jaxols.fit_kernel(K, y, ridge=ridge), jaxols.kernel_path(K, y, [ridge])
    expected = exact.solve(X, y, ridge=ridge)
    for result in fit, path.best():
        assert_allclose([result.r2, result.score(K, y)], 1 - expected.rss / expected.tss, atol=1e-3)
    centred = X - X.mean(0, float)
    hat = centred @ np.linalg.solve(centred.T @ centred + ridge * np.eye(8), centred.T) + 1 / 200
    assert_allclose(path.cv_error, (((y - hat @ y) / (1 - hat.diagonal())) ** 2).mean(), rtol=1e-3)


@pytest.mark.parametrize("offset", [2e4, 1e6])
def test_a_ridge_under_the_rounding_of_the_kernel_is_reported(rng, offset):
    X = rng.normal(size=(200, 2)) * [10, 1] + [offset, 0]
    K, y = np.float32(X @ X.T), np.float32(X[:, 1])
    with pytest.warns(jaxols.FitWarning, match="ridge is too small for the rounding error of K"):
        assert jaxols.fit_kernel(K, y, ridge=1.0).status == Status.INACCURATE
    with pytest.warns(jaxols.FitWarning, match="ridge is too small for the rounding error of K"):
        assert np.isfinite(jaxols.kernel_path(K, y, [1.0]).cv_error).all()


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16], ids=["bfloat16", "float16"])
def test_a_half_precision_kernel_is_fitted_as_the_numbers_that_it_holds(rng, half):
    X, (_, y, _) = rng.normal(size=(20, 3)), draw(rng, 20, np.float32)
    K = (X @ X.T).astype(half)
    expected = solve_bordered(K, y, np.ones(20), 1.0)[0]
    assert_allclose(jaxols.fit_kernel(K, y, ridge=1.0).coef, expected, atol=1e-5)
    with pytest.raises(ValueError, match="not positive semidefinite"):
        jaxols.fit_kernel((X @ X.T - np.eye(20)).astype(half), y, ridge=1.0)
