"""With a few very large rows, every entry point gives the correct fit or a non-OK status."""

import warnings

import data_generators
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxols
from jaxols import FitWarning, Moments, Status

pytestmark = pytest.mark.slow

SLOPES = np.array([1, -2, 1.0])
ROW_COUNT = 100


def merge_one_by_one(X, y, weights):
    merged = Moments.of(X[:1], y[:1], weights[:1])
    for i in range(1, len(X)):
        merged = merged.merge(Moments.of(X[i : i + 1], y[i : i + 1], weights[i : i + 1]))
    return merged


ENTRY_POINTS = {
    "fit_stream": lambda X, y, w: jaxols.fit_stream([(X[:7], y[:7], w[:7]), (X[7:], y[7:], w[7:])]),
    "Moments.fit": lambda X, y, w: Moments.of(X, y, w).fit(),
    "merge": lambda X, y, w: merge_one_by_one(X, y, w).decay(0.5).fit(),
    "bounds": lambda X, y, w: Moments.of(X, y, w).fit(bounds=(-9, 9)),
    "Moments.ridge_path": lambda X, y, w: Moments.of(X, y, w).ridge_path([0]).best(),
    "grouped": lambda X, y, w: jaxols.grouped(X, y, np.zeros(ROW_COUNT, int), weights=w)[0],
    "rolling": lambda X, y, w: jaxols.rolling(X, y, ROW_COUNT, weights=w)[-1],
}


def draw(rng, dtype):
    X = rng.normal(size=(ROW_COUNT, 3))
    return X.astype(dtype), (X @ SLOPES).astype(dtype), np.ones(ROW_COUNT, dtype)


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_a_sentinel_row_gives_the_slopes_or_a_warning_that_names_it(rng, dtype, entry):
    cases = [(0, 1e4), (0, 999999999), (50, 1e20), (slice(10, 30), -9e36), (99, 1e12)]
    for rows, magnitude in cases:
        X, y, weights = draw(rng, dtype)
        X[rows], y[rows] = magnitude, 0
        with warnings.catch_warnings(record=True, action="always") as caught:
            fit = ENTRY_POINTS[entry](X, y, weights)
        if fit.status == Status.OK:
            assert_allclose(fit.coef, SLOPES, atol=1e-3)
        else:
            assert abs(magnitude) > 1e4 and np.isfinite(fit.coef).all()
            assert "far larger or heavier than the rest" in str(caught[0].message)
            assert ("Float64 data" in str(caught[0].message)) <= (dtype == np.float32)


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_one_huge_weight_gives_the_slopes_or_a_status(rng, entry):
    X, y, weights = draw(rng, np.float32)
    weights[40] = 1e24
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        fit = ENTRY_POINTS[entry](X, y, weights)
    assert fit.status != Status.OK or np.allclose(fit.coef, SLOPES, atol=1e-3)


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_exactly_dependent_columns_have_status_ok(rng, entry):
    logits = np.exp(15 * rng.normal(size=(ROW_COUNT, 3)))
    designs = [
        data_generators.all_dummies(rng, ROW_COUNT, 3),
        logits / logits.sum(1, keepdims=True),
    ]
    for generator in (
        data_generators.lognormal,
        data_generators.one_outlier,
        data_generators.heavy_tailed_rows,
        data_generators.random_walks,
    ):
        designs.append(generator(rng, ROW_COUNT, 2)[:, [0, 1, 0]] * 1e6)
    for X in map(np.float32, designs):
        y = np.float32(X[:, 1] / X[:, 1].std() + rng.normal(size=ROW_COUNT))
        for weights in np.ones(ROW_COUNT), 0.7 ** np.arange(ROW_COUNT)[::-1]:
            assert ENTRY_POINTS[entry](X, y, np.float32(weights)).status == Status.OK


def test_only_the_windows_and_groups_that_hold_a_sentinel_are_flagged(rng):
    X, y, _ = draw(rng, np.float32)
    X[45], y[45] = 999999999, 0
    X[80:] = 1e9 * X[80:, [0, 1, 0]]  # Large rows whose columns are exactly dependent.
    with pytest.warns(FitWarning):
        groups = jaxols.grouped(X, y, np.arange(ROW_COUNT) // 20)
    assert groups.status.tolist() == [0, 0, Status.INACCURATE, 0, 0]
    status = np.asarray(jax.jit(jaxols.rolling, static_argnums=2)(X[:80], y[:80], 10).status)
    assert np.flatnonzero(status).tolist() == list(range(45, 55))


@pytest.mark.parametrize("entry", ["per-target ridge", "folds", "Moments"])
def test_an_inaccurate_decomposition_gives_its_best_answer(rng, entry):
    X = np.float32(rng.normal(size=(ROW_COUNT, 40)))
    y, ridges = X[:, :2] + 1, np.float32([1, 2])
    X[0], y[0] = 999999999, 0
    with pytest.warns(FitWarning, match="INACCURATE"):
        if entry == "folds":
            fit = jaxols.ridge_path(X, y, ridges, folds=3).best()
        elif entry == "Moments":
            fit = Moments.of(X, y).fit(ridge=ridges[None])
        else:
            fit = jaxols.fit(X, y, ridge=ridges[None])
    assert fit.status == Status.INACCURATE
    assert_allclose(fit.predict(X[1:]).mean(0), y[1:].mean(0), atol=0.1)
