"""Independent reference solutions for problems with a lasso and bounds."""

import itertools
from typing import NamedTuple

import numpy as np


class Task(NamedTuple):
    """A problem with one target. `ridge`, `lasso`, `lower` and `upper` have shape (p,)."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    ridge: np.ndarray
    lasso: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    def rows(self, intercept=True):
        """Return the unpenalised `(A, b)` in extended precision, with one row for each ridge."""
        X, y, w = (np.longdouble(a[self.weights > 0]) for a in self[:3])
        A, b = ((a - intercept * np.average(a, 0, w)).T * np.sqrt(w) for a in (X, y))
        return np.vstack([A.T, np.diag(np.sqrt(np.longdouble(self.ridge)))]), np.pad(b, (0, len(A)))

    def objective(self, coef):
        A, b = self.rows()
        return float(((b - A @ coef) ** 2).sum() + self.lasso @ np.abs(np.longdouble(coef)))

    def minimise_on_active_set(self, coef, free):
        """Minimise over the `free` coefficients, with their signs in the lasso term fixed."""
        (A, b), optimum = self.rows(), np.longdouble(coef)
        norms = np.linalg.norm(np.float64(A[:, free]), axis=0) + 1e-300
        inverse = np.linalg.pinv(np.float64(A[:, free]) / norms, 1e-13) / norms[:, None]
        for _ in range(4):
            slope = (A.T @ (b - A @ optimum) - self.lasso * np.sign(coef) / 2)[free]
            optimum[free] += inverse @ (inverse.T @ slope)
        return optimum

    def is_free(self, coef):
        return (coef > self.lower) & (coef < self.upper) & ((coef != 0) | (self.lasso == 0))

    def errors(self, coef):
        """Return `(error, violation)`, relative to the minimiser on the active set of `coef`.

        `error` is that of the scaled coefficients. `violation` is the steepest feasible descent
        at the minimiser, as a cosine. If both are near zero, the optimality conditions hold.
        """
        assert ((coef >= self.lower) & (coef <= self.upper)).all()
        A, b = self.rows()
        optimum = self.minimise_on_active_set(coef, self.is_free(coef) & (coef != 0))
        norms, slope = np.sqrt((A * A).sum(0)), A.T @ (b - A @ optimum)
        up = np.where(coef < self.upper, slope - np.where(coef >= 0, 1, -1) * self.lasso / 2, 0)
        down = np.where(coef > self.lower, -slope - np.where(coef <= 0, 1, -1) * self.lasso / 2, 0)
        norm, scale = np.linalg.norm(norms * optimum), np.linalg.norm(b) + norms @ np.abs(optimum)
        violation = (np.maximum(up, down) / (norms * scale + 1e-300)).max()
        return float(
            np.linalg.norm(norms * (coef - optimum)) / (norm + 1e-3 * scale + 1e-300)
        ), float(violation)

    def minimise_by_enumeration(self):
        """Return the minimum objective over all active sets and sign patterns."""
        min_objective, p = np.inf, len(self.lasso)
        for states in itertools.product(range(5), repeat=p):
            coef = np.choose(states, [self.lower, self.upper, np.zeros(p), np.ones(p), -np.ones(p)])
            if np.isfinite(coef).all():
                coef = np.clip(
                    self.minimise_on_active_set(coef, np.array(states) > 2), self.lower, self.upper
                )
                min_objective = min(min_objective, self.objective(coef))
        return min_objective


def draw_problem(rng, X, dtype=np.float64):
    """Return a `Task` with a random mix of a lasso, bounds, a ridge, weights, offsets and noise."""
    n, p = X.shape
    std = X.std(0) + (X.std(0) == 0)
    true_coef = rng.normal(size=p) * (rng.random(p) < 0.6) / std
    y = X @ true_coef + rng.choice([1e-4, 1]) * rng.normal(size=n) + 3
    X = X + rng.choice([0, 30]) * std
    weights = rng.choice([0, 0.5, 1, 3], n) if rng.random() < 0.5 else np.ones(n)
    variant = rng.integers(4)
    max_slope = np.abs((X - X.mean(0)).T @ y / std).max()
    lasso = (variant != 0) * max_slope * 10 ** rng.uniform(-3, 0) * std * (rng.random(p) < 0.9)
    lower = [0, -np.inf, rng.choice([-np.inf, -0.5, 0, 0.1], p), -np.inf][variant] / std
    upper = (
        np.inf if variant != 2 else np.maximum(lower, rng.choice([np.inf, 0.5, 0, -0.1], p) / std)
    )
    ridge = (rng.random() < 0.4) * n * std**2 * 10 ** rng.uniform(-4, 0)
    columns = (np.broadcast_to(a, p) for a in (ridge, lasso, lower, upper))
    return Task._make(a.astype(dtype) for a in (X, y, weights, *columns))
