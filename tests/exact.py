"""Least squares in rational arithmetic, and problems that are hard in floating point."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
import scipy.linalg

rational = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])


class Exact(NamedTuple):
    coef: np.ndarray
    intercept: float
    rank: int
    rss: float
    tss: float


def eliminate(matrix, rhs):
    """Return `(solution, rank)` of a consistent system, with the free unknowns set to zero."""
    rows = np.column_stack([matrix, rhs])
    pivots = []
    for j in range(len(matrix)):
        i = len(pivots)
        candidates = [r for r in range(i, len(rows)) if rows[r, j] != 0]
        if candidates:
            rows[[i, candidates[0]]] = rows[[candidates[0], i]]
            rows[i] = rows[i] / rows[i, j]
            is_other_row = np.arange(len(rows)) != i
            rows[is_other_row] -= np.outer(rows[is_other_row, j], rows[i])
            pivots.append(j)
    solution = np.full(len(matrix), Fraction(0))
    solution[pivots] = rows[: len(pivots), -1]
    return solution, len(pivots)


def solve(X, y, *, intercept=True, weights=None, ridge=0.0):
    """Return the least-norm minimiser, treating the floating-point inputs as exact."""
    w = np.ones(len(y)) if weights is None else np.asarray(weights)
    X, y, w = (rational(np.asarray(a)[w != 0]) for a in (X, y, w))
    mean_x, mean_y = (w @ a / w.sum() * intercept for a in (X, y))
    X, y = X - mean_x, y - mean_y
    gram, rhs = (X.T * w) @ X, (X.T * w) @ y
    gram = gram + np.diag(rational(np.broadcast_to(ridge, len(gram))))
    coef, rank = eliminate(gram, rhs)
    if rank < len(gram):
        coef = gram @ eliminate(gram @ gram, rhs)[0]
    rss, tss = w @ (y - X @ coef) ** 2, w @ y**2
    return Exact(coef.astype(float), float(mean_y - mean_x @ coef), rank, float(rss), float(tss))


def solve_by_qr(X, y, *, intercept=True, weights=None, ridge=0.0):
    """Return `(coef, intercept)` by LAPACK's QR of centred rows in `X.dtype`: a stable baseline."""
    w = np.ones(len(y), X.dtype) if weights is None else weights
    mean_x, mean_y = (w @ a / w.sum() * intercept for a in (X, y))
    penalty = np.diag(np.sqrt(np.broadcast_to(ridge, X.shape[1]))).astype(X.dtype)
    q, r = scipy.linalg.qr(np.vstack([(X - mean_x) * w[:, None] ** 0.5, penalty]), mode="economic")
    coef = scipy.linalg.solve_triangular(r, q[: len(y)].T @ ((y - mean_y) * w**0.5))
    return coef, mean_y - mean_x @ coef


def compute_scaled_error(coef, constant, expected, X, *, intercept=True, weights=None, ridge=0.0):
    """Return the relative error with all columns, including the intercept's, at equal scale."""
    X = np.asarray(X, float)
    X = X - np.average(X, 0, weights) * intercept
    scale = np.append(np.sqrt(np.average(X**2, 0, weights)), 1)
    actual_params = np.append(np.asarray(coef, float), float(constant))
    expected_params = np.append(*expected[:2])
    return np.linalg.norm((actual_params - expected_params) * scale) / np.linalg.norm(
        expected_params * scale
    )


def draw_conditioned_matrix(rng, n, p, cond):
    """Return a unit-variance matrix with log-spaced singular values and condition `cond`."""
    r = min(n, p)
    left, right = (np.linalg.qr(rng.normal(size=(m, r)))[0] for m in (n, p))
    X = left * np.geomspace(1, 1 / cond, r) @ right.T
    return X / X.std()


def draw_hard_problem(rng, n, p, dtype, *, weighted=False, penalised=False, intercept=True):
    """Draw `(X, y, options)`, varying condition, noise, units, offsets, order, weights, ridge."""
    digits = 4.5 if dtype == np.float32 else 11
    cond = 10 ** (digits * rng.random() ** 2)
    X = draw_conditioned_matrix(rng, n, p, cond)
    if rng.random() < 0.2:
        X[:, : p // 2] = (rng.random((n, p // 2)) < 0.5) * 0.1 + (np.eye(n, p // 2) * 0.3)
    signal = X @ rng.normal(size=p)
    y = signal + rng.choice([0, 1e-4, 0.1, 10]) * rng.normal(size=n)
    if rng.random() < 0.4:
        offsets = rng.normal(size=p) * 10 ** rng.uniform(-1, digits - np.log10(cond))
        X, y = X + offsets, y + rng.choice([0, 1, 100])
    if rng.random() < 0.3:
        order = np.argsort(X[:, 0])
        X, y = X[order], y[order]
    units = 10 ** rng.uniform(-6, 6, p) if rng.random() < 0.5 else np.ones(p)
    options = {"intercept": intercept}
    if weighted:
        weights = 10 ** rng.uniform(-1, 1, n) * (rng.random(n) > 0.2) * 10 ** rng.uniform(-3, 3)
        options["weights"] = weights.astype(dtype)
    if penalised:
        options["ridge"] = (10 ** rng.uniform(-8, 2) * units**2).astype(dtype)
    return (X * units).astype(dtype), y.astype(dtype), options
