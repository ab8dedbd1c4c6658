import pickle
import warnings

import chex
import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxols
from jaxols import Moments, Status

pytestmark = pytest.mark.slow

ROWS, COLUMNS = 20, 3
RTOL = {np.float32: 1e-5, np.float64: 1e-12}


def summarise_chunks(X, y, weights=None):
    weights = np.ones(len(y), X.real.dtype) if weights is None else weights
    starts = range(0, len(y), ROWS)
    return [Moments.of(*(a[i : i + ROWS] for a in (X, y, weights))) for i in starts]


def merge_all(parts):
    return parts[0] if len(parts) == 1 else merge_all(parts[1:]).merge(parts[0])


def draw_noisy_data(rng, dtype, n=3 * ROWS):
    X = rng.normal(size=(n, COLUMNS))
    return X.astype(dtype), (X @ [1, -2, 3] + 4 + rng.normal(size=n)).astype(dtype)


def assert_is_exact(fit, X, y, **options):
    expected = exact.solve(X, y, **options)
    rtol = RTOL[X.dtype.type]
    assert fit.status == Status.OK and fit.rank == expected.rank and fit.coef.dtype == X.dtype
    assert_allclose(
        fit.coef, expected.coef, rtol=rtol, atol=rtol * 1e-3 * np.abs(expected.coef).min()
    )
    assert_allclose(fit.intercept, expected.intercept, rtol=rtol)
    assert_allclose(fit.rss, expected.rss, rtol=rtol)
    assert_allclose(fit.r2, 1 - expected.rss / expected.tss, rtol=rtol)


@pytest.mark.parametrize("intercept", [True, False])
def test_hard_problems_merged_in_any_order_are_as_accurate_as_qr(rng, dtype, intercept):
    for _ in range(40):
        X, y, options = exact.draw_hard_problem(
            rng, 3 * ROWS, COLUMNS, dtype, weighted=True, penalised=True, intercept=intercept
        )
        options["ridge"] *= rng.choice(np.array([0, 1], dtype))
        parts = summarise_chunks(X, y, options["weights"])
        fit = merge_all([parts[i] for i in rng.permutation(3)]).fit(intercept, options["ridge"])
        expected = exact.solve(X, y, **options)
        error, qr_error = (
            exact.compute_scaled_error(*params, expected, X, **options)
            for params in ((fit.coef, fit.intercept), exact.solve_by_qr(X, y, **options))
        )
        assert fit.status == Status.OK and error <= max(RTOL[dtype], qr_error)


def fit_in_chunks(X, y, weights=None):
    return merge_all(summarise_chunks(X, y, weights)).fit(ridge=np.zeros(COLUMNS, X.real.dtype))


def test_offsets_drift_and_extreme_units_change_nothing(rng, dtype):
    X, y = draw_noisy_data(rng, dtype)
    large = float(np.finfo(dtype).max) ** 0.7
    drift = np.repeat([[0], [1e3], [2e3]], ROWS, 0)
    for transformed in (X + 1e4, X + drift, X * [large, 1, 1 / large]):
        assert_is_exact(fit_in_chunks(transformed.astype(dtype), y), transformed.astype(dtype), y)


def test_dependent_and_constant_columns_get_the_least_norm_answer(rng, dtype):
    X, y = draw_noisy_data(rng, dtype)
    X[:, 1], X[:, 2] = 1024 * X[:, 0], 0.1
    assert_is_exact(fit_in_chunks(X, y), X, y)


def test_a_nearly_exact_fit_keeps_the_digits_of_its_rss(rng, x64):
    X = draw_noisy_data(rng, np.float64)[0]
    y = X @ [1, 2, 3] + 4 + 1e-8 * rng.normal(size=len(X))
    assert_is_exact(fit_in_chunks(X, y), X, y)


@pytest.mark.parametrize(("cond", "status"), [(1e9, Status.OK), (3e13, Status.INACCURATE)])
def test_conditioning_beyond_double_double_is_reported_as_inaccurate(rng, x64, cond, status):
    X = exact.draw_conditioned_matrix(rng, 3 * ROWS, COLUMNS, cond)
    y = X @ [1, 2, 3] + 1e-3 * rng.normal(size=len(X))
    with warnings.catch_warnings(action="ignore", category=jaxols.FitWarning):
        expected, fit = exact.solve(X, y), fit_in_chunks(X, y)
    assert fit.rank == COLUMNS and fit.status == status
    assert (
        status != Status.OK
        or exact.compute_scaled_error(fit.coef, fit.intercept, expected, X) < 1e-11
    )


@pytest.mark.parametrize(("cond", "noise"), [(1, 1), (1, 1e-3), (1e4, 1e-3)])
def test_long_chunks_are_accurate_with_or_without_extended_sums(rng, dtype, cond, noise):
    X = exact.draw_conditioned_matrix(rng, 4100, COLUMNS, cond)
    X, y = X.astype(dtype), (X @ [1, -2, 3] + 4 + noise * rng.normal(size=len(X))).astype(dtype)
    fit, expected = Moments.of(X, y).fit(ridge=np.zeros(COLUMNS, dtype)), exact.solve(X, y)
    assert exact.compute_scaled_error(fit.coef, fit.intercept, expected, X) < RTOL[dtype]
    assert_allclose(fit.rss, expected.rss, rtol=10 * RTOL[dtype])


def test_complex_rows_and_several_targets(rng, x64):
    X, coef = (rng.normal(size=(*shape, 2)) @ [1, 1j] for shape in ((2 * ROWS, 3), (3, 2)))
    X[:, 2] = X[:, 1] + 1e-9 * X[:, 2]
    y = X @ coef + np.array([[1j, 2]]) + 1e-12 * rng.normal(size=(2 * ROWS, 2))
    fit = merge_all(summarise_chunks(X, y)).fit()
    expected = np.linalg.lstsq(np.column_stack([np.ones(len(X)), X]), y)[0]
    assert fit.status == Status.OK
    assert_allclose(np.vstack([fit.intercept, fit.coef]), expected, rtol=1e-5)


def test_complex_rows_and_several_targets_with_no_intercept(rng, x64):
    X, coef = (rng.normal(size=(*shape, 2)) @ [1, 1j] for shape in ((2 * ROWS, 3), (3, 2)))
    X[:, 2] = X[:, 1] + 1e-9 * X[:, 2]
    y = X @ coef + 1e-12 * rng.normal(size=(2 * ROWS, 2))
    fit = Moments.of(X, y).fit(intercept=False)
    assert fit.status == Status.OK and not fit.intercept.any()
    assert_allclose(fit.coef, np.linalg.lstsq(X, y)[0], rtol=1e-5)


def test_a_decaying_scan_carry_is_a_weighted_fit_with_the_same_gradient(rng):
    X, y = draw_noisy_data(rng, np.float32)
    X += 100

    def compute_scan_loss(X, y, factor, ridge):
        def merge_chunk(carry, chunk):
            return carry.decay(factor).merge(Moments.of(*chunk)), None

        chunks = X.reshape(3, ROWS, COLUMNS), y.reshape(3, ROWS)
        fit = jax.lax.scan(merge_chunk, Moments.of(X[:0], y[:0]), chunks)[0].fit(ridge=ridge)
        return fit.coef.sum() + fit.intercept / 100 + fit.rss / 100

    def compute_reference_loss(X, y, factor, ridge):
        weights = jnp.repeat(factor ** jnp.array([2.0, 1.0, 0.0]), ROWS)
        A = jnp.column_stack([jnp.ones(len(X)), X])
        gram = A.T @ (weights[:, None] * A) + jnp.diag(ridge * jnp.array([0.0, 1, 1, 1]))
        theta = jnp.linalg.solve(gram, A.T @ (weights * y))
        return theta[1:].sum() + theta[0] / 100 + weights @ (y - A @ theta) ** 2 / 100

    actual = jax.jit(jax.value_and_grad(compute_scan_loss, range(4)))(X, y, 0.5, 2.0)
    with jax.enable_x64(True):
        float64_args = X.astype(float), y.astype(float), 0.5, 2.0
        expected = jax.device_get(
            jax.jit(jax.value_and_grad(compute_reference_loss, range(4)))(*float64_args)
        )
    chex.assert_trees_all_close(jax.device_get(actual), expected, rtol=1e-4, atol=1e-5)


def test_under_vmap_an_invalid_or_singular_element_does_not_affect_the_others(rng):
    X, y = (np.stack([a] * 3) for a in draw_noisy_data(rng, np.float32, ROWS))
    X[1, 4, 0], X[2, :, 1] = np.nan, 2 * X[2, :, 0]
    batch = jax.vmap(Moments.of)(X, y)
    fits = jax.vmap(Moments.fit)(batch)
    assert fits.status[1] == Status.INVALID_INPUT and np.isnan(fits.coef[1]).all()
    for i in (0, 2):
        assert_is_exact(jax.tree.map(lambda a, i=i: a[i], fits), X[i], y[i])
    with pytest.raises(ValueError, match=r"INVALID_INPUT in 1 of 3 members \(1\)"):
        batch.fit()


def test_counts_stay_exact_past_float32s_integers(rng):
    X, y = draw_noisy_data(rng, np.float32, ROWS)
    moments = Moments.of(X, y, np.ones(ROWS, np.float32))
    for _ in range(35):
        moments = moments.merge(moments)
    moments = moments.merge(Moments.of(X, y, (np.arange(ROWS) == 0).astype(np.float32)))
    assert moments.count == moments.weight == ROWS * 2**35 + 1


def test_zero_weight_rows_are_ignored(rng):
    X, y = draw_noisy_data(rng, np.float32)
    weights = np.ones(len(y), np.float32)
    weights[: ROWS + 3], X[:5] = 0, np.nan
    assert_is_exact(fit_in_chunks(X, y, weights), X, y, weights=weights)
    empty_fit = fit_in_chunks(X, y, 0 * weights)
    assert empty_fit.status == Status.OK and empty_fit.rank == 0 and not empty_fit.coef.any()


def test_a_pickle_keeps_float64_when_x64_is_off(rng):
    X, y = draw_noisy_data(rng, np.float64)
    with jax.enable_x64(True):
        pickled = pickle.dumps(summarise_chunks(X, y))
    fit = jax.device_get(merge_all(pickle.loads(pickled)).fit(ridge=np.zeros(COLUMNS)))
    assert_is_exact(fit, X, y)


def test_no_float64_leaks_out_while_x64_is_off(rng):
    leaves = jax.tree.leaves(merge_all(summarise_chunks(*draw_noisy_data(rng, np.float32))))
    assert {leaf.dtype for leaf in leaves} == {np.dtype(np.float32)}


def test_bad_arguments_are_named(rng):
    X, y = draw_noisy_data(rng, np.float32, ROWS)
    (moments,) = summarise_chunks(X, y)
    with pytest.raises(ValueError, match=r"shape \(n, 2\).*shape \(n, 3\)"):
        moments.merge(jax.eval_shape(Moments.of, X[:, :2], y))
    with pytest.raises(TypeError, match="other must be a Moments"):
        moments.merge(jaxols.Status.OK)
    with pytest.raises(ValueError, match=r"factor is -0\.5"):
        moments.decay(-0.5)
    with pytest.raises(ValueError, match=r"ridge\[1\] is -1"):
        moments.fit(ridge=np.array([1, -1, 1], np.float32))
    X[7, 2] = np.inf
    with pytest.raises(ValueError, match=r"X\[7, 2\] is inf"):
        summarise_chunks(X, y)


def test_the_derivative_at_a_factor_of_zero_is_the_one_sided_limit():
    old, new = Moments.of([1.0, 2], [3.0, 5]), Moments.of([1.0, 3], [1.0, 1])

    def compute_slope(factor):
        decayed = old.decay(factor)
        return Moments.of(np.zeros(0), np.zeros(0)).merge(decayed).merge(new).fit(False).coef[0]

    # The slope is (4 + 13 g) / (10 + 5 g).
    assert_allclose(jax.jit(jax.value_and_grad(compute_slope))(0.0), [0.4, 1.1], rtol=1e-5)
    assert old.decay(0).fit().intercept == 0


def test_summaries_that_both_decayed_to_zero_keep_their_derivatives_when_merged(rng):
    X = np.float32(rng.normal(size=(12, 2)) + np.repeat([[5, 0], [-3, 9], [1, 1]], 4, 0))
    y = np.float32(rng.normal(size=12))
    first, second, new = (Moments.of(X[i : i + 4], y[i : i + 4]) for i in (0, 4, 8))

    def compute_coef(factor):
        return first.decay(factor).decay(0.5).merge(second.decay(factor)).merge(new).fit().coef

    A, old_weights = np.column_stack([np.ones(12), X]), np.repeat([0.5, 1, 0], 4)
    residuals = y - A @ np.linalg.lstsq(A[8:], np.float64(y[8:]))[0]
    expected = np.linalg.solve(A[8:].T @ A[8:], A.T @ (old_weights * residuals))[1:]
    assert_allclose(jax.jit(jax.jacrev(compute_coef))(0.0), expected, rtol=1e-4)


@pytest.mark.usefixtures("x64")
def test_a_float64_summary_of_far_fewer_rows_than_columns_has_their_rank(rng):
    X, y = rng.normal(size=(8, 100)), rng.normal(size=8)
    fit = Moments.of(X, y).fit()
    assert fit.status == Status.OK and fit.rank == 7
    expected = np.linalg.pinv(X - X.mean(0), 1e-10) @ (y - y.mean())
    assert_allclose(fit.coef, expected, rtol=0, atol=1e-13)
