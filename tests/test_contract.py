"""The accuracy contract, on every kind of data. `JAXOLS_DRAWS` sets the samples per kind."""

import os

import data_generators
import exact
import jax
import numpy as np
import pytest
import scipy.linalg

import jaxols

DRAWS = int(os.environ.get("JAXOLS_DRAWS", 4))
RTOL = {np.float32: 1e-5, np.float64: 1e-12}

pytestmark = pytest.mark.skipif(
    np.finfo(np.longdouble).eps > 1e-18, reason="the reference needs more digits than float64"
)


def qr(matrix):
    """Return the reduced Householder QR factorisation, computed in the dtype of `matrix`."""
    if matrix.dtype != np.longdouble:
        return scipy.linalg.qr(matrix, mode="economic")
    r, reflectors = matrix.copy(), []
    for j in range(matrix.shape[1]):
        v = r[j:, j].copy()
        v[0] += np.copysign(np.sqrt(v @ v), v[0])
        reflectors.append(v * np.sqrt(2 / (v @ v)))
        r[j:, j:] -= np.outer(reflectors[j], reflectors[j] @ r[j:, j:])
    q = np.eye(*matrix.shape, dtype=matrix.dtype)
    for j, v in reversed([*enumerate(reflectors)]):
        q[j:] -= np.outer(v, v @ q[j:])
    return q, np.triu(r[: matrix.shape[1]])


def back_substitute(upper, b):
    x = b.copy()
    for j in reversed(range(len(b))):
        x[j] = (x[j] - upper[j, j + 1 :] @ x[j + 1 :]) / upper[j, j]
    return x


def solve_by_qr(dtype, X, y, weights, ridge, dependence):
    """Return the least-norm `(coef, intercept)`. The null vector `dependence` is projected out."""
    X, y, w = (np.asarray(a[weights > 0], dtype) for a in (X, y, weights))
    mean_x, mean_y = w @ X / w.sum(), w @ y / w.sum()
    A, b, p = (X - mean_x) * np.sqrt(w)[:, None], (y - mean_y) * np.sqrt(w), X.shape[1]
    _, unique_indices, unique_inverse = np.unique(X.astype(float), True, True, axis=0)
    if ridge:
        q, r = qr(np.vstack([A, np.sqrt(dtype(ridge)) * np.eye(p, dtype=dtype)]))
        coef = back_substitute(r, q[: len(b)].T @ b)
    elif len(unique_indices) <= p - (dependence is not None):
        # Interpolate the mean `y` of each distinct row. Centring makes the last row redundant.
        group_weights = (unique_inverse == np.arange(len(unique_indices))[:, None]) * w
        q, r = qr((X - mean_x)[unique_indices[:-1]].T)
        targets = (group_weights @ (y - mean_y) / group_weights.sum(1))[:-1]
        coef = q @ back_substitute(r.T[::-1, ::-1], targets[::-1])[::-1]
    else:
        basis = np.eye(p, dtype=dtype)
        if dependence is not None:
            basis = qr(np.column_stack([dependence, basis[:, 1:]]).astype(dtype))[0][:, 1:]
        q, r = qr(A @ basis)
        coef = basis @ back_substitute(r, q.T @ b)
    return coef, mean_y - mean_x @ coef


def recompute_dependence(dependence, X, weights):
    """Return the null vector of `X` as stored: rounding to float32 perturbs `dependence`."""
    if dependence is None or X.dtype != np.float32:
        return dependence
    X, weights = X.astype(float), weights.astype(float)
    rows = (X - np.average(X, 0, weights)) * np.sqrt(weights)[:, None]
    return np.linalg.svd(rows, full_matrices=False)[2][-1]


def draw(rng, kind, shape, dtype, weighted):
    n, p = shape
    X = kind(rng, n, p)
    signal = X @ (rng.normal(size=p) / np.maximum(X.std(0), 1e-3))
    y = signal + signal.std() * rng.choice([0, 1e-3, 0.3, 5]) * rng.normal(size=n)
    if rng.random() < 0.5:
        X = X + np.round(X.std(0) * rng.normal(size=p) * rng.choice([3, 100]))
    y = y - y.mean() + rng.choice([0, 0, 100])
    weights, ridge = np.ones(n), 0
    if weighted:
        weights = rng.lognormal(0, 1, n) * (rng.random(n) > 0.1) * 10 ** rng.uniform(-3, 3)
        ridge = rng.choice([0, 0, 1e-4, 1e-1, 1e6]) * weights.sum() * np.median(X.var(0))
    return X.astype(dtype), y.astype(dtype), weights.astype(dtype), dtype(ridge)


@pytest.mark.timeout(150 * DRAWS)
@pytest.mark.parametrize("batched", [False, True], ids=["eager", "vmapped"])
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weights and ridge"])
@pytest.mark.parametrize("shape", [(60, 7), (2601, 4), (200, 35), (12, 40)], ids=str)
def test_every_kind_of_data_is_within_the_tolerance_or_twice_qrs_error(
    rng, dtype, shape, weighted, batched
):
    def fit(X, y, weights, ridge):
        return jaxols.fit(X, y, weights=weights, ridge=ridge) if weighted else jaxols.fit(X, y)

    rng, generators = rng.spawn(2)[batched], data_generators.KINDS * DRAWS
    problems = [draw(rng, generator, shape, dtype, weighted) for generator in generators]
    if batched:
        fits = jax.device_get(jax.vmap(fit)(*map(np.stack, zip(*problems, strict=True))).check())
        solutions = zip(fits.coef, fits.intercept, strict=True)
    else:
        solutions = (
            (result.coef, result.intercept) for result in (fit(*problem) for problem in problems)
        )

    failures = []
    for i, (generator, problem, actual) in enumerate(
        zip(generators, problems, solutions, strict=True)
    ):
        X, _, weights, _ = problem
        dependence = recompute_dependence(
            data_generators.dependence(generator, shape[1]), X, weights
        )
        expected = [a.astype(float) for a in solve_by_qr(np.longdouble, *problem, dependence)]
        actual_error, qr_error = (
            exact.compute_scaled_error(*result, expected, X, weights=weights)
            for result in (actual, solve_by_qr(dtype, *problem, dependence))
        )
        if not actual_error <= max(RTOL[dtype], 2 * qr_error):
            failures.append(f"{i}, {generator.__name__}: {actual_error:.1e}, and QR {qr_error:.1e}")
    assert failures == []
