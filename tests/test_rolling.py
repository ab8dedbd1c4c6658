import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxols
from jaxols import FitWarning, Status

pytestmark = pytest.mark.slow

# The window spans several chunks and is a multiple of none.
ROWS, WINDOW = 520, 211
traced = jax.jit(jaxols.rolling, static_argnums=2)


def draw_series(rng, dtype, n=ROWS):
    X = 100 + rng.normal(size=(n, 2)).cumsum(0)
    return X.astype(dtype), (X @ [1, -2] + rng.normal(size=n)).astype(dtype)


def assert_windows_are_exact(fits, X, y, window, ends, weights=None, **options):
    fits, rtol = jax.device_get(fits), 1e-6 if X.dtype == np.float32 else 1e-12
    for end in ends:
        rows = slice(end + 1 - (window or end + 1), end + 1)
        window_options = options | {"weights": None if weights is None else weights[rows]}
        reference = exact.solve(X[rows], y[rows], **window_options)
        assert fits.status[end] == Status.OK and fits.rank[end] == reference.rank
        actual, expected = np.append(fits.coef[end], fits.intercept[end]), np.append(*reference[:2])
        assert_allclose(actual, expected, atol=rtol * np.abs(expected).max(), rtol=0)
        assert_allclose(fits.rss[end], reference.rss, rtol=1e-6, atol=1e-12 * reference.tss)
        r2 = 1 - reference.rss / reference.tss if reference.tss else 1
        assert_allclose(fits.r2[end], r2, atol=1e-6 if X.dtype == np.float32 else 1e-9, rtol=0)


def test_each_window_is_the_fit_of_its_rows_and_nan_until_it_is_full(rng):
    X, y = draw_series(rng, np.float32)
    weights = (rng.random(ROWS) * (rng.random(ROWS) > 0.2)).astype(np.float32)
    X[weights == 0] = np.nan
    fits = jaxols.rolling(X, y, WINDOW, weights=weights, ridge=3.0).check()
    assert fits.coef.shape == (ROWS, 2) and np.isnan(fits.coef[: WINDOW - 1]).all()
    assert_windows_are_exact(fits, X, y, WINDOW, range(WINDOW - 1, ROWS, 11), weights, ridge=3.0)


def test_a_nan_reaches_only_the_windows_that_hold_it(rng):
    X, y = draw_series(rng, np.float32)
    options = {"weights": np.ones(ROWS, np.float32), "ridge": 0.0}
    clean_fits = jaxols.rolling(X, y, WINDOW, **options)
    y[250] = np.nan
    with pytest.warns(FitWarning, match=r"y\[250\] is nan"):
        fits = jaxols.rolling(X, y, WINDOW, **options)
    has_nan = (np.arange(ROWS) >= 250) & (np.arange(ROWS) < 250 + WINDOW)
    assert_array_equal(fits.status, has_nan * Status.INVALID_INPUT.value)
    assert np.isnan(fits.coef[has_nan]).all()
    assert_allclose(fits.coef[~has_nan], clean_fits.coef[~has_nan], rtol=1e-6)
    options["weights"][3] = -1
    with pytest.raises(ValueError, match=r"weights\[3\] is -1"):
        jaxols.rolling(X, y, WINDOW, **options)


@pytest.mark.parametrize("trouble", ["collinear", "dependent", "outlier", "timestamps", "units"])
def test_ill_conditioned_float64_windows_are_accurate(rng, x64, trouble):
    X, y = draw_series(rng, np.float64)
    if trouble == "collinear":
        X[:, 1] = X[:, 0] + 1e-8 * X[:, 1]
    elif trouble == "dependent":
        X[100:400, 1] = 2 * X[100:400, 0]
    elif trouble == "outlier":
        X[230] = 1e9
    elif trouble == "timestamps":
        X[:, 0] = 1.7e12 + np.arange(ROWS)
    else:
        X *= [1e200, 1e-200]
    assert_windows_are_exact(traced(X, y, WINDOW), X, y, WINDOW, range(WINDOW - 1, ROWS, 37))


def test_an_outlier_has_no_effect_after_it_leaves_the_window():
    x = np.arange(12, dtype=np.float32)
    y = 1 + 2 * x
    x[2] = 1e9
    with jax.debug_nans(True):
        fits = jaxols.rolling(x, y, 4)
    assert_allclose(fits.coef[6:, 0], 2, rtol=1e-6)
    assert_allclose(fits.intercept[6:], 1, rtol=1e-6)


def test_expanding_windows_start_from_the_least_norm_fit_of_one_row(rng):
    X, y = draw_series(rng, np.float32, 150)
    fits = jaxols.rolling(X, y, None, intercept=False)
    assert_windows_are_exact(fits, X, y, None, [0, 1, 2, 47, 48, 96, 149], intercept=False)


def test_the_gradient_of_a_batch_is_that_of_each_windows_slope(rng):
    x, y = rng.normal(size=(2, 2, 12)).astype(np.float32)
    y[0, 0] = np.nan

    def compute_slopes(x, y):
        x, y = (jnp.stack([a[i : i + 4] for i in range(1, 9)]) for a in (x, y))
        x -= x.mean(1, keepdims=True)
        return (x * y).sum(1) / (x * x).sum(1)

    def compute_gradient(compute_slopes):
        return jax.jit(jax.grad(lambda x, y: (jax.vmap(compute_slopes)(x, y) ** 2).sum(), (0, 1)))(
            x, y
        )

    actual = compute_gradient(lambda x, y: jaxols.rolling(x, y, 4).coef[4:, 0])
    assert_allclose(actual, compute_gradient(compute_slopes), rtol=1e-4, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("window", [0, -1, 2.5, True])
def test_a_window_must_be_a_positive_integer(window):
    with pytest.raises(ValueError, match="window must be an integer of at least 1"):
        jaxols.rolling([1.0, 2.0], [1.0, 2.0], window)


@pytest.mark.parametrize(("n", "window"), [(0, 3), (5, 9)])
def test_there_is_one_entry_for_each_row_even_if_no_window_is_full(n, window):
    fits = jax.eval_shape(lambda: jaxols.rolling(jnp.ones((n, 2)), jnp.ones((n, 3)), window))
    assert fits.coef.shape == (n, 2, 3) and fits.status.shape == (n,)


def test_long_windows_are_merged_from_whole_chunks_and_the_rows_at_both_ends(rng):
    X, y = draw_series(rng, np.float32, 9001)
    fits = jax.device_get(jaxols.rolling(X, y, 5003))
    for end in 5002, 5003, 7001, 9000:
        rows = slice(end - 5002, end + 1)
        expected = exact.solve_by_qr(X[rows].astype(float), y[rows].astype(float))
        assert_allclose(fits.coef[end], expected[0], rtol=1e-6)
