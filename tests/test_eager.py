"""Eager fits pad small data and defer their fallbacks, and agree with jitted fits."""

import chex
import data_generators
import exact
import jax
import numpy as np
import pytest
from programs import assert_no_compilation

import jaxols


def draw(rng, n, dtype=np.float32, kind=data_generators.correlated):
    X = kind(rng, n, 7)
    return X.astype(dtype), (X.sum(1) + 3 + rng.normal(size=n)).astype(dtype)


def test_eager_and_jitted_fits_agree_on_every_kind_of_data(rng, dtype):
    jitted, rtol = jax.jit(jaxols.fit), 1e-5 if dtype == np.float32 else 1e-11
    for kind in data_generators.KINDS:
        X, y = draw(rng, 60, dtype, kind)
        eager, traced = jaxols.fit(X, y), jitted(X, y)
        chex.assert_trees_all_equal_shapes_and_dtypes(eager, traced)
        assert (eager.rank, eager.status) == (traced.rank, traced.status)
        expected = np.asarray(traced.coef, float), float(traced.intercept)
        assert exact.compute_scaled_error(eager.coef, eager.intercept, expected, X) < rtol
        np.testing.assert_allclose([eager.rss, eager.r2], [traced.rss, traced.r2], rtol=1e-5)


def test_two_thousand_row_counts_share_a_few_programs(rng, caplog):
    X, y = draw(rng, 2020)
    for n in (20, 500, 2020):
        jaxols.fit(X[:n], y[:n])
    with assert_no_compilation(caplog):
        fits = {n: jaxols.fit(X[:n], y[:n]) for n in range(20, 2020)}
    for n in (20, 256, 257, 1024, 1025):
        expected = exact.solve_by_qr(X[:n].astype(float), y[:n].astype(float))
        assert exact.compute_scaled_error(fits[n].coef, fits[n].intercept, expected, X[:n]) < 1e-6


def test_a_new_large_row_count_compiles_only_the_pass_over_the_rows(rng, caplog):
    X, y = draw(rng, 20_001)
    jaxols.fit(X[1:], y[1:])
    with jax.log_compiles():
        jaxols.fit(X, y)
    assert sum("Compiling" in record.message for record in caplog.records) == 1


def test_concrete_arrays_can_be_fitted_inside_a_trace():
    compute_scaled_slope = jax.jit(
        lambda scale: scale * jaxols.fit([0, 1, 2, 3, 4], [1, 3, 2, 5, 4]).coef
    )
    np.testing.assert_allclose(compute_scaled_slope(10.0), [8], rtol=1e-6)


@pytest.mark.parametrize("kind", [np.int64, np.uint64])
def test_integers_beyond_32_bits_do_not_wrap_with_x64_off(kind):
    x = np.arange(5, dtype=kind) * kind(2**32)
    fit = jaxols.fit(x, [1, 3, 2, 5, 4])
    np.testing.assert_allclose([fit.coef[0] * 2.0**32, fit.intercept], [0.8, 1.4], rtol=1e-6)


def test_a_loose_tolerance_skips_the_passes_that_it_does_not_need(rng):
    X = exact.draw_conditioned_matrix(rng, 3000, 7, 3e5).astype(np.float32)
    y = (X.sum(1) + 3 + rng.normal(size=len(X))).astype(np.float32)
    tight, loose = (jaxols.fit(X, y, solver=jaxols.NormalEquations(r)) for r in (None, 1e-2))
    assert tight.steps > 0 and loose.steps == 0
    assert exact.compute_scaled_error(loose.coef, loose.intercept, exact.solve(X, y), X) < 1e-2


def test_fallbacks_are_compiled_only_for_data_that_needs_them(rng, x64, caplog):
    X, y = (a[:, :6] if a.ndim == 2 else a for a in draw(rng, 60, np.float64))
    jaxols.fit(X, y)
    with assert_no_compilation(caplog):
        jaxols.fit(X + 1, y)
    X[:, 1] = X[:, 0] + 1e-10 * X[:, 1]
    with jax.log_compiles():
        fit = jaxols.fit(X, y).check()
    assert sum("Compiling" in record.message for record in caplog.records) == 1
    assert exact.compute_scaled_error(fit.coef, fit.intercept, exact.solve(X, y), X) < 1e-10
