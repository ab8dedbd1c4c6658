"""Large problems are processed in blocks: scratch memory is small, and no block is skipped."""

import math

import data_generators
import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from programs import get_scratch_bytes, make_spec

import jaxols

pytestmark = pytest.mark.slow

cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU takes larger blocks")


@cpu_only
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((1_000_003, 32), None), ((16_384, 128, 8), 0), ((100_000, 20), (None, None, 0))],
    ids=["tall", "batch", "bootstrap"],
)
def test_scratch_memory_is_under_a_quarter_of_the_input(dtype, shape, axes):
    def fit_weighted(X, y, weights):
        return jaxols.fit(X, y, weights=weights)

    weights = (500, shape[0]) if isinstance(axes, tuple) else shape[:-1]
    args = [make_spec(*s, dtype=dtype) for s in (shape, shape[:-1], weights)]
    max_input_bytes = max(math.prod(a.shape) for a in args) * np.dtype(dtype).itemsize
    assert (
        get_scratch_bytes(fit_weighted if axes is None else jax.vmap(fit_weighted, axes), *args)
        < max_input_bytes / 4
    )


@cpu_only
def test_a_wide_fit_needs_less_than_the_size_of_x():
    shape = 509, 16_001
    assert get_scratch_bytes(jaxols.fit, make_spec(*shape), make_spec(509)) < 4 * math.prod(shape)


@pytest.mark.parametrize(
    ("solver", "ridge"), [(jaxols.NormalEquations(), 0.5), (jaxols.QR(), 0.0)], ids=["ridge", "QR"]
)
def test_a_wide_fit_in_overlapping_blocks_of_columns(rng, dtype, solver, ridge):
    X = (data_generators.relu(rng, 37, 7207) + 3).astype(dtype)
    y, weights = rng.normal(size=37).astype(dtype), rng.lognormal(size=37).astype(dtype)
    X[1], weights[2], X[2] = X[0], 0, np.nan
    result = jaxols.fit(X, y, weights=weights, ridge=ridge, solver=solver).check()

    X, y, w = (np.delete(a, 2, 0).astype(float) for a in (X, y, weights))
    mean_x, mean_y = w @ X / w.sum(), w @ y / w.sum()
    left, values, right = np.linalg.svd((X - mean_x) * w[:, None] ** 0.5, full_matrices=False)
    filter_factors = (values / (values**2 + ridge))[:34]
    coef = right[:34].T @ (filter_factors * (left[:, :34].T @ ((y - mean_y) * w**0.5)))
    assert result.rank == (7207 if ridge else 34)
    error = exact.compute_scaled_error(
        result.coef, result.intercept, (coef, mean_y - mean_x @ coef), X
    )
    assert error < (1e-6 if dtype == np.float32 else 1e-11)


@cpu_only
def test_half_precision_is_not_cast_whole():
    X, y = make_spec(700_003, 37, dtype=jnp.bfloat16), make_spec(700_003, dtype=jnp.bfloat16)
    assert get_scratch_bytes(jaxols.fit, X, y) < X.size * X.dtype.itemsize / 2


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("shape", [(40_003, 6), (12, 40)], ids=["tall", "wide"])
def test_half_precision_gives_the_fit_of_its_numbers_in_float32(rng, half, shape):
    X = (data_generators.correlated(rng, *shape) + 1).astype(half)
    y = (X.astype(float).sum(1) + rng.normal(size=len(X))).astype(half)
    result = jaxols.fit(X, y)
    X, y = X.astype(float), y.astype(float)
    coef = np.linalg.lstsq(X - X.mean(0), y - y.mean(), rcond=1e-10)[0]
    assert result.coef.dtype == np.float32
    expected = coef, y.mean() - X.mean(0) @ coef
    assert exact.compute_scaled_error(result.coef, result.intercept, expected, X) < 1e-6


@cpu_only
def test_the_gradient_of_rolling_needs_a_few_times_its_result():
    gradient = jax.grad(lambda X, y: jnp.nansum(jaxols.rolling(X, y, 250).coef))
    assert (
        get_scratch_bytes(gradient, make_spec(100_000, 50), make_spec(100_000))
        < 10 * 4 * 100_000 * 50
    )


def test_the_gradient_of_rolling_across_tiles_is_that_of_each_window(rng):
    X, window = data_generators.correlated(rng, 3001, 15).astype(np.float32), 151
    y, ends = rng.normal(size=3001).astype(np.float32), np.arange(window - 1, 3001, 31)
    actual = jax.jit(jax.grad(lambda y: jaxols.rolling(X, y, window).coef[ends].sum()))(y)
    expected = np.zeros(len(y))
    for end in ends:
        rows = X[end + 1 - window : end + 1].astype(float)
        expected[end + 1 - window : end + 1] += np.linalg.pinv(rows - rows.mean(0)).sum(0)
    assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
