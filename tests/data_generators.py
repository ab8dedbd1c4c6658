"""Realistic design matrices. Each generator takes `(rng, n, p)` and returns shape (n, p)."""

import numpy as np


def gaussian(rng, n, p):
    return rng.standard_normal((n, p))


def correlated(rng, n, p):
    """Return columns whose singular values decay as 1 / i."""
    r = min(n, p)
    rotation = np.linalg.qr(rng.standard_normal((p, r)))[0]
    return rng.standard_normal((n, r)) / np.arange(1, r + 1) @ rotation.T


def one_factor(rng, n, p):
    return rng.standard_normal((n, 1)) + rng.uniform(0.03, 0.5) * rng.standard_normal((n, p))


def random_walks(rng, n, p):
    return rng.standard_normal((n, p)).cumsum(0)


def shared_trend(rng, n, p):
    return np.linspace(0, 30, n)[:, None] * rng.uniform(0.5, 2, p) + rng.standard_normal((n, p))


def relu(rng, n, p):
    hidden = correlated(rng, n, p)
    return np.maximum(hidden / hidden.std() + 0.3, 0)


def layer_normalised(rng, n, p):
    """Return rows that each sum to zero, up to rounding."""
    hidden = correlated(rng, n, p)
    return (hidden - hidden.mean(1, keepdims=True)) / hidden.std(1, keepdims=True)


def fourier_features(rng, n, p):
    inputs = rng.standard_normal((n, max(p // 8, 3)))
    return np.cos(inputs @ rng.standard_normal((inputs.shape[1], p)) + rng.uniform(0, 7, p))


def tabular(rng, n, p):
    """Return a mix of dummy, age and income columns."""
    X = (rng.random((n, p)) < rng.uniform(0.2, 0.6, p)) * 1.0
    X[:, ::4] = rng.integers(18, 90, X[:, ::4].shape)
    X[:, 1::4] = np.round(rng.lognormal(10.5, 0.7, X[:, 1::4].shape))
    return X


def all_dummies(rng, n, p):
    """Return a matrix whose first three columns are dummies that sum to one."""
    X = rng.standard_normal((n, p))
    X[:, :3] = np.eye(3)[rng.permutation(n) % 3]
    return X


def counts(rng, n, p):
    return rng.poisson(rng.uniform(1, 5, p) * rng.gamma(4, 0.25, (n, 1))) * 1.0


def lognormal(rng, n, p):
    return np.exp(1.5 * one_factor(rng, n, p))


def heavy_tailed_rows(rng, n, p):
    return correlated(rng, n, p) / np.sqrt(rng.chisquare(2, (n, 1)))


def powers(rng, n, p):
    X = rng.standard_normal((n, p))
    X[:, :4] = rng.uniform(0, 10, (n, 1)) ** np.arange(1, min(p, 4) + 1)
    return X


def repeated_rows(rng, n, p):
    distinct_count = min(3 * p + 1, max(n // 2, min(n, p + 8)))
    return rng.standard_normal((distinct_count, p))[np.arange(n) * distinct_count // n]


def periodic(rng, n, p):
    cycles = rng.uniform(0.02, 0.08, p) + 0.4 * np.arange(p) / p
    return np.sin(2 * np.pi * cycles * np.arange(n)[:, None] + rng.uniform(0, 7, p))


def sorted_rows(rng, n, p):
    X = one_factor(rng, n, p)
    return X[np.argsort(X[:, 0])]


def one_outlier(rng, n, p):
    X = correlated(rng, n, p)
    X[rng.choice([0, n // 2, rng.integers(n)])] *= 1000
    return X


KINDS = [
    *(gaussian, correlated, one_factor, random_walks, shared_trend),
    *(relu, layer_normalised, fourier_features),
    *(tabular, all_dummies, counts, lognormal, heavy_tailed_rows, powers),
    *(repeated_rows, periodic, sorted_rows, one_outlier),
]


def dependence(kind, p):
    """Return the `v` for which `X @ v` is constant for generator `kind`, or None."""
    return {layer_normalised: np.ones(p), all_dummies: (np.arange(p) < 3) * 1.0}.get(kind)


def decays(rng, n, p):
    """Return a dictionary of exponentials, whose adjacent columns are nearly collinear."""
    return np.exp(-np.linspace(0, rng.uniform(5, 15), n)[:, None] / np.geomspace(0.02, 5, p))


def overlapping_peaks(rng, n, p):
    distances = np.linspace(0, 1, n)[:, None] - np.linspace(0, 1, p)
    return np.exp(-((distances / rng.uniform(0.05, 0.15)) ** 2) / 2)


# Fits to these generators are well posed only under a constraint.
DICTIONARIES = [decays, overlapping_peaks]
