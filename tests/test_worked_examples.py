"""Small inputs that other libraries get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxols

pytestmark = pytest.mark.slow

x, y = np.arange(5, dtype="f4"), np.array([1, 3, 2, 5, 4], "f4")


def assert_line(fit, slope=0.8, intercept=1.4):
    np.testing.assert_allclose([fit.coef[0], fit.intercept], [slope, intercept], rtol=2e-6)


def fit_without_intercept(X, y):
    return jaxols.fit(np.asarray(X, "f4"), np.asarray(y, "f4"), intercept=False)


def test_a_line_and_its_sums_of_squares():
    fit = jaxols.fit(x, y)
    assert_line(fit)
    np.testing.assert_allclose([fit.rss, fit.r2], [3.6, 0.64], rtol=1e-6)
    assert repr(fit).startswith(
        "Fit(coef=[0.8], intercept=1.4, rank=1, rss=3.6, r2=0.64, status=OK"
    )


def test_r2_without_an_intercept_is_uncentred():
    fit = fit_without_intercept(x, y)
    np.testing.assert_allclose([fit.coef[0], fit.r2], [19 / 15, 0.8751515], rtol=1e-6)


@pytest.mark.parametrize(
    ("X", "target", "in_X"),
    [
        ([[1, 0], [0, 1], [0, 0]], [1, 2, 3], [[-1, -2], [-1, -2], [3, 3]]),
        ([[1, 0], [2, 0], [2, 0]], [3, 0, 3], np.array([[1, 1], [-4, 2], [-1, 2]]) / 9),
    ],
    ids=["tied", "zero"],
)
def test_gradient_at_tied_and_zero_singular_values(X, target, in_X):
    X, target = np.array(X, "f4"), np.array(target, "f4")
    gradients = jax.grad(lambda *a: jaxols.fit(*a, intercept=False).coef.sum(), (0, 1))(X, target)
    np.testing.assert_allclose(gradients[0], in_X, atol=1e-6)
    np.testing.assert_allclose(gradients[1], np.linalg.pinv(X).sum(0), atol=1e-6)


def test_mixed_column_sizes():
    t = np.arange(0, 1000, 100)
    fit = fit_without_intercept(np.vander(t, 3, increasing=True), 50 + t / 100 + (t / 100) ** 2)
    np.testing.assert_allclose(fit.coef, [50, 0.01, 1e-4], rtol=1e-5)


def test_the_rank_cut_off_does_not_grow_with_the_rows():
    a, b = np.tile([[1, -1, 1, -1], [1, 1, -1, -1]], 25_000)
    np.testing.assert_allclose(
        fit_without_intercept(np.c_[a, b / 128], a + b).coef, [1, 128], rtol=1e-6
    )


def test_a_very_tall_sum_does_not_drift():
    ones = np.ones(2**23 + 8, "f4")
    np.testing.assert_allclose(fit_without_intercept(ones, 5 * ones).coef, 5, rtol=1e-6)
    np.testing.assert_allclose(fit_without_intercept(0.1 * ones, 0.7 * ones).coef, 7, rtol=1e-5)


def test_a_large_offset():
    assert_line(jaxols.fit(x + 10_000, y), intercept=-7998.6)


@pytest.mark.parametrize("kind", [np.int64, np.float64])
def test_timestamps_are_fitted_or_refused_with_the_remedy(kind):
    timestamps = x.astype(kind) + 1_700_000_000
    with pytest.raises(ValueError, match=r"Subtract an offset.*jax_enable_x64"):
        jaxols.fit(timestamps, y)
    with jax.enable_x64(True):
        assert_line(jaxols.fit(timestamps, y.astype(kind)), intercept=1.4 - 0.8 * 1.7e9)


def test_traced_integer_timestamps_are_invalid_and_not_wrong():
    fit = jax.jit(jaxols.fit)(np.arange(5, dtype="i4") + 1_700_000_000, y)
    assert fit.status == jaxols.Status.INVALID_INPUT


def test_products_are_not_rounded_to_tf32():
    H = scipy.linalg.hadamard(1024)[:, :32]
    np.testing.assert_allclose(
        fit_without_intercept((1 + 2**-12) * H, H.sum(1)).coef, 0.99975592, 2e-6
    )


def test_a_rank_deficient_batch_element_does_not_affect_the_others():
    X = np.array([[[1, 2], [2, 4], [3, 6]], [[2, 0], [1, 1], [0, 2]]], "f4")
    targets = np.array([[5, 10, 15], [1, 3, 1]], "f4")
    fits = jax.vmap(lambda *a: jaxols.fit(*a, intercept=False))(X, targets).check()
    np.testing.assert_allclose(fits.coef, [[1, 2], [5 / 6, 5 / 6]], rtol=1e-6)
    assert fits.rank.tolist() == [1, 2]


def test_a_constant_column_gets_a_zero_coefficient():
    fit = jaxols.fit(np.c_[x, np.full(5, 0.1, "f4")], y)
    assert_line(fit)
    assert fit.coef[1] == 0


def test_a_zero_matrix_has_rank_zero_and_zero_coefficients():
    fit = fit_without_intercept(np.zeros((4, 3)), [1, 2, 3, 4])
    assert (fit.coef.tolist(), fit.rank, fit.rss) == ([0, 0, 0], 0, 30)


def test_batch_axes_as_long_as_the_data_are_not_misread():
    k = np.arange(1, 26, dtype="f4").reshape(5, 5, 1)
    grid = np.broadcast_to(x, (5, 5, 5))
    fits = jax.vmap(jax.vmap(jaxols.fit))(grid, k * y)
    np.testing.assert_allclose(fits.coef, 0.8 * k, rtol=2e-6)
    for rows in (x, grid):
        np.testing.assert_allclose(fits.predict(rows), k * (0.8 * x + 1.4), rtol=2e-6)


def test_the_last_members_of_a_huge_batch_are_solved():
    batch_size = 2_200_000 if jax.default_backend() == "gpu" else 20_001
    X = jnp.broadcast_to(2 * jnp.eye(16), (batch_size, 16, 16))
    coef = jax.vmap(lambda *a: jaxols.fit(*a, intercept=False).coef)(X, jnp.ones((batch_size, 16)))
    assert jnp.abs(coef - 0.5).max() < 1e-6


def test_a_missing_value_of_weight_zero_is_ignored():
    def sum_outputs(x, y, weights):
        fit = jaxols.fit(x, y, weights=weights)
        return fit.coef[0] + fit.intercept + fit.rss + fit.r2, fit

    is_present = np.arange(5) != 2
    with_nans = (np.where(is_present, a, np.nan) for a in (x, y))
    gradients, fit = jax.grad(sum_outputs, (0, 1, 2), has_aux=True)(
        *with_nans, is_present.astype("f4")
    )
    assert_line(fit, intercept=1.65)
    assert np.isfinite(gradients).all() and not np.array(gradients)[:, 2].any()


@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_computed_in_float32(kind):
    fit = jaxols.fit(x.astype(kind), jnp.asarray(y, kind))
    assert_line(fit)
    assert fit.coef.dtype == np.float32


def test_a_complex_column():
    column = np.array([1, 1j], "c8")
    np.testing.assert_allclose(jaxols.fit(column, (2 - 1j) * column, intercept=False).coef, 2 - 1j)
