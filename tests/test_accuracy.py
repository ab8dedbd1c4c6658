"""The contract in docs/accuracy.md, against exact arithmetic."""

import functools

import exact
import jax
import nist
import numpy as np
import pytest

import jaxols

pytestmark = pytest.mark.slow


@functools.partial(jax.jit, static_argnums=(0, 1))
def fit_batch(solver, intercept, X, y, options):
    def fit(X, y, options):
        return jaxols.fit(X, y, intercept=intercept, solver=solver, **options)

    return jax.vmap(fit)(X, y, options)


def errors(rng, shape, dtype, solver, count=60, **kind):
    """Yield the scaled errors of `solver` and of Householder QR for `count` random problems."""
    problems = [exact.draw_hard_problem(rng, *shape, dtype, **kind) for _ in range(count)]
    X, y, options = jax.tree.map(lambda *a: np.stack(a), *problems)
    fits = fit_batch(solver, bool(options.pop("intercept")[0]), X, y, options).check()
    for (X, y, options), *actual in zip(problems, fits.coef, fits.intercept, strict=True):
        expected = exact.solve(X, y, **options)
        solutions = actual, exact.solve_by_qr(X, y, **options)
        yield [
            exact.compute_scaled_error(*solution, expected, X, **options) for solution in solutions
        ]


def get_rtol(dtype):
    return 1e-5 if dtype == np.float32 else 1e-12


@pytest.mark.parametrize(
    ("shape", "kind"),
    [((40, 5), {"intercept": False}), ((60, 9), {"weighted": True, "penalised": True})],
    ids=["plain", "weights and ridge"],
)
def test_the_default_solver_is_within_the_tolerance_or_twice_qrs_error(rng, dtype, shape, kind):
    actual, qr_errors = np.array([*errors(rng, shape, dtype, jaxols.NormalEquations(), **kind)]).T
    assert (actual <= np.maximum(get_rtol(dtype), 2 * qr_errors)).all()
    assert qr_errors.max() > 10 * actual.max()


@pytest.mark.parametrize("solver", [jaxols.NormalEquations(rtol=0), jaxols.QR(), jaxols.SVD()])
def test_refinement_reaches_the_last_digits(rng, dtype, solver):
    max_error = max(error for error, _ in errors(rng, (30, 4), dtype, solver, count=30))
    assert max_error < (
        8 * np.finfo(dtype).eps if getattr(solver, "rtol", 1) == 0 else get_rtol(dtype)
    )


def test_tall_fits_of_sorted_rows_are_accurate_at_any_condition_number_and_rank(rng, dtype):
    # Integers small enough for either dtype, and a residual that is orthogonal by construction.
    n, p = 20_002, 40
    coef = rng.integers(1, 4, p)
    for coupling, offset, nullity in [
        (0, 0, 0),
        (0, 3000, 0),
        (100, 0, 0),
        (3000, 0, 0),
        (0, 0, 1),
    ]:
        unique_rows = rng.integers(-3, 4, (n // 2, p)) + offset
        unique_rows[:, 1:] += coupling * unique_rows[:, :1]
        unique_rows[:, -1] = unique_rows[:, -2] if nullity else unique_rows[:, -1]
        X = np.repeat(unique_rows[np.argsort(unique_rows[:, 0])], 2, 0)
        y = X @ coef + 7 + np.tile([5, -5], n // 2)
        fit = jaxols.fit(X.astype(dtype), y.astype(dtype))
        expected = np.append(coef[:-2], [coef[-2:].mean()] * 2) if nullity else coef
        assert exact.compute_scaled_error(fit.coef, fit.intercept, (expected, 7), X) < get_rtol(
            dtype
        )
        assert fit.rank == p - nullity
        np.testing.assert_allclose(fit.rss, 25 * n, rtol=1e-4)


def test_a_well_conditioned_fit_needs_no_refinement(rng, dtype):
    X = rng.normal(size=(20_002, 40))
    y = X.sum(1) + rng.normal(size=len(X))
    assert jaxols.fit(X.astype(dtype), y.astype(dtype)).steps == 0


def test_accuracy_is_invariant_to_column_and_target_scaling(rng, dtype):
    X, y = rng.normal(size=(40, 5)).astype(dtype), rng.normal(size=40).astype(dtype)
    limit = np.finfo(dtype).maxexp - 10
    powers = rng.integers(-limit // 2, limit // 2, (60, 6))
    powers[:2], powers[2, :5], powers[3, :5] = ([[limit], [-limit + 10]], limit - 20, 20 - limit)
    powers[2:4, 5] = 0
    scales = (2.0**powers).astype(dtype)
    fits = fit_batch(
        jaxols.NormalEquations(), False, X * scales[:, None, :5], y * scales[:, 5:], {}
    )
    actual = np.asarray(fits.check().coef, float) * 2.0 ** (powers[:, :5] - powers[:, 5:])
    expected = exact.solve(X, y, intercept=False)
    assert np.abs(actual - expected.coef).max() < get_rtol(dtype) * np.linalg.norm(expected.coef)
    np.testing.assert_allclose(fits.r2, 1 - expected.rss / expected.tss, rtol=1e-4)


@pytest.mark.skipif(not nist.DIRECTORY, reason="JAXOLS_NIST_DIR does not name NIST's data sets")
@pytest.mark.parametrize("name", nist.NAMES)
def test_nist_data_sets_get_the_digits_that_the_docs_claim(dtype, name):
    X, y, certified = nist.load(name, dtype)
    intercept, p = certified["intercept"], X.shape[1]
    claimed_digits = nist.read_documented_digits(dtype).get(name)
    for column, rtol in enumerate([None, 0]):
        fit = jaxols.fit(X, y, intercept=intercept, solver=jaxols.NormalEquations(rtol))
        if (name, dtype) == ("Filip", np.float32):
            assert fit.rank < p
            continue
        expected = exact.solve(X, y, intercept=intercept)
        digits = nist.count_correct_digits(
            np.append(fit.coef, fit.intercept), np.append(*expected[:2])
        )
        assert round(digits, 1) >= claimed_digits[column] and int(fit.rank) == p


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 2500, 771), "f8"), ((1, 900, 257), "c8"), ((3, 200, 41), "f4"), ((3, 41, 200), "f4")],
    ids=str,
)
def test_many_columns_in_uneven_panels_need_no_refinement(x64, rng, shape, dtype):
    X = rng.normal(size=shape) + (1j if dtype == "c8" else 0) * rng.normal(size=shape)
    X, y = X.astype(dtype), (X.sum(-1) + rng.normal(size=shape[:-1])).astype(dtype)
    fits = jax.vmap(jaxols.fit)(X, y).check()
    assert not fits.steps.any()
    for X_i, y_i, coef in zip(X.astype(complex), y.astype(complex), fits.coef, strict=True):
        expected = np.linalg.lstsq(X_i - X_i.mean(0), y_i - y_i.mean(), 1e-10)[0]
        rtol = 1e-12 if dtype == "f8" else 1e-5
        assert np.linalg.norm(np.asarray(coef) - expected) < rtol * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "shape", [(40, 256, 6), (6, 16384, 6), (12, 2047, 13), (6, 2047, 24)], ids=str
)
def test_two_valued_columns_and_targets_whose_sums_round_one_way_meet_the_contract(rng, shape):
    batch_size, n, p = shape
    for flip_probability in (0.5, 0.1, 0.05):
        dummies = (rng.random((batch_size, n, 1)) < 0.4) ^ (rng.random(shape) < flip_probability)
        X = (dummies * rng.uniform(0.5, 2, (batch_size, 1, p))).astype("f4")
        score = X @ rng.normal(size=(batch_size, p, 1)) + rng.normal(size=(batch_size, n, 1))
        y = (1.3 * (score > score.mean(1, keepdims=True)))[..., 0].astype("f4")
        fits = jax.device_get(jax.vmap(jaxols.fit)(X, y).check())
        for X_i, y_i, coef, intercept in zip(X, y, fits.coef, fits.intercept, strict=True):
            expected = np.linalg.lstsq(np.c_[X_i, np.ones(n)], y_i.astype(float))[0]
            column_scales = np.r_[X_i.std(0), 1]
            error = np.linalg.norm((np.r_[coef, intercept] - expected) * column_scales)
            assert error < 1e-5 * np.linalg.norm(expected * column_scales), flip_probability


def test_masked_rows_of_plain_or_two_valued_columns_meet_the_contract(rng):
    gaussian = rng.normal(size=(2047, 6))
    dummies = 1.3 * ((rng.random((2047, 1)) < 0.4) ^ (rng.random((2047, 6)) < 0.2))
    X, is_present = np.stack([gaussian, dummies]).astype("f4"), rng.random(2047) < 0.7
    y = X.sum(-1) + rng.normal(size=2047).astype("f4")
    X[:, ~is_present] = 0
    fits = jax.vmap(lambda X, y: jaxols.fit(X, y, weights=is_present))(X, y).check()
    for rows, target, *actual in zip(X, y, fits.coef, fits.intercept, strict=True):
        expected = exact.solve(rows, target, weights=is_present)
        assert exact.compute_scaled_error(*actual, expected, rows, weights=is_present) < 2e-7
