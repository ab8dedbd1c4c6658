"""GradientDescent: its accuracy, and the status that reports convergence."""

import re

import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from programs import assert_no_compilation
from sklearn.datasets import load_diabetes

import jaxols
from jaxols import ConjugateGradient, GradientDescent, Status

pytestmark = pytest.mark.slow

N, P = 442, 10
RTOL = {np.float32: 1e-4, np.float64: 1e-8}
CONDITION = {np.float32: 100, np.float64: 1000}
LINE_X, LINE_Y = np.arange(5, dtype=np.float32), np.float32([1, 3, 2, 5, 4])


def fit_by_descent(X, y, dtype, weights=None, ridge=0.0):
    """Fit by gradient descent. All calls have the same shapes, so each dtype compiles once."""
    weights = np.ones(N) if weights is None else weights
    X, y, weights, ridge = (np.asarray(a, dtype) for a in (X, y, weights, ridge))
    return jaxols.fit(X, y, weights=weights, ridge=ridge, solver=GradientDescent())


def solution(X, y, dtype, **options):
    return exact.solve(X.astype(dtype), y.astype(dtype), **options)


def compute_distance(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def test_every_number_of_the_unscaled_diabetes_fit_is_within_the_tolerance(dtype):
    X, y = load_diabetes(return_X_y=True, scaled=False)
    fit, expected = fit_by_descent(X, y, dtype), solution(X, y, dtype)
    assert fit.status == Status.OK
    assert fit.rank is None
    assert fit.coef.dtype == fit.rss.dtype == fit.error.dtype == dtype
    np.testing.assert_allclose(fit.coef, expected.coef, rtol=RTOL[dtype])
    np.testing.assert_allclose(fit.intercept, expected.intercept, rtol=RTOL[dtype])
    np.testing.assert_allclose(fit.r2, 1 - expected.rss / expected.tss, rtol=RTOL[dtype] / 100)


@pytest.mark.parametrize("noise", [0, 1])
def test_the_documented_condition_numbers_converge_at_any_column_scale(dtype, rng, noise):
    X = exact.draw_conditioned_matrix(rng, N, P, CONDITION[dtype])
    y = X @ rng.normal(size=P) + noise * rng.normal(size=N)
    X = (X + rng.normal(size=P)) * 10 ** rng.uniform(-6, 6, P)
    fit, expected = fit_by_descent(X, y, dtype), solution(X, y, dtype)
    assert fit.status == Status.OK
    assert compute_distance(fit.coef, expected.coef) <= fit.error <= RTOL[dtype]
    assert exact.compute_scaled_error(fit.coef, fit.intercept, expected, X) <= RTOL[dtype]


def test_a_tiny_gradient_is_not_mistaken_for_convergence(dtype, rng):
    X = rng.normal(size=(N, P))
    X[:, 1] = X[:, 0] + RTOL[dtype] / 10 * X[:, 1]
    with pytest.warns(jaxols.FitWarning, match="NOT_CONVERGED.*more steps"):
        fit = fit_by_descent(X, X[:, 0], dtype)
    assert fit.status == Status.NOT_CONVERGED
    assert fit.error > 0.01


def test_dependent_columns_give_the_predictions_of_the_closed_form(dtype, rng):
    X, y = rng.normal(size=(N, P)), rng.normal(size=N)
    X[:, 0], X[:, 1] = 0.1, 0.3 * X[:, 2] + X[:, 3]
    fit, reference = fit_by_descent(X, y, dtype), solution(X[:, 2:], y, dtype)
    assert fit.coef[0] == 0
    expected = X[:, 2:] @ reference.coef + reference.intercept
    assert compute_distance(fit.predict(X.astype(dtype)), expected) <= RTOL[dtype]


def generate_dependent_columns(rng, kind):
    """Return `(X, y)` with large column offsets and a linearly dependent last column.

    The dependence is exact, or holds up to rounding if `kind` is "layer-normalised".
    """
    X, offsets = rng.normal(size=(100, 6)), np.round(2e4 * rng.normal(size=6))
    if kind == "sum":
        X = np.round(64 * X) / 64
        X[:, -1] = X[:, 0] + X[:, 1]
    elif kind == "dummies":
        X[:, 2:] = np.eye(4)[rng.integers(0, 4, 100)]
    else:
        X = (X - X.mean(1, keepdims=True)) / X.std(1, keepdims=True) * rng.uniform(0.5, 2, 6)
    return np.float32(X + offsets), np.float32(X @ rng.normal(size=6) + rng.normal(size=100))


@pytest.mark.parametrize("kind", ["sum", "dummies", "layer-normalised"])
@pytest.mark.parametrize("solver", [GradientDescent(), ConjugateGradient()], ids=["GD", "CG"])
def test_dependent_columns_with_offsets_add_only_rounding_error_to_predictions(rng, solver, kind):
    roundoff, norm = 2.0**-24, np.linalg.norm
    for _ in range(20):
        X, y = generate_dependent_columns(rng, kind)
        fit, reference = jaxols.fit(X, y, solver=solver), exact.solve(X[:, :-1], y)
        assert fit.status == Status.OK
        predicted = np.asarray(fit.predict(X), float)
        X, coef, intercept = X.astype(float), np.asarray(fit.coef, float), float(fit.intercept)
        actual, expected = X @ coef + intercept, X[:, :-1] @ reference.coef + reference.intercept
        term_magnitudes = np.abs(X) @ np.abs(coef) + abs(intercept)
        tolerance = 1e-4 * norm(expected - expected.mean())
        assert (np.abs(predicted - actual) <= (len(coef) + 1) * roundoff * term_magnitudes).all()
        if kind == "layer-normalised":
            # The choice of the omitted column changes predictions by one rounding of `X`.
            tolerance += roundoff * norm(np.abs(X[:, :-1]) @ np.abs(reference.coef))
        else:
            # Rounding shifts all predictions equally, so offsets do not affect their differences.
            assert np.std(actual - expected) <= 1e-4 * np.std(expected)
        assert norm(actual - expected) <= tolerance + roundoff * norm(term_magnitudes)


def test_weights_masks_and_ridge_mean_what_they_do_in_closed_form(dtype, rng):
    X, y = exact.draw_conditioned_matrix(rng, N, P, 30) + 5, rng.normal(size=N)
    weights = rng.integers(0, 4, N) / 2
    X[weights == 0], y[weights == 0] = np.nan, np.inf
    fit = fit_by_descent(X, y, dtype, weights, ridge=3)
    expected = solution(X, y, dtype, weights=weights, ridge=3)
    assert compute_distance(fit.coef, expected.coef) <= RTOL[dtype]
    np.testing.assert_allclose(fit.rss, expected.rss, rtol=RTOL[dtype])


def test_rows_masked_down_to_a_wide_problem_give_the_least_norm(dtype, rng):
    X, y = rng.normal(size=(N, P)) * np.arange(1, P + 1), rng.normal(size=N)
    weights = np.arange(N) < 5
    expected = solution(X, y, dtype, weights=weights)
    assert compute_distance(fit_by_descent(X, y, dtype, weights).coef, expected.coef) <= RTOL[dtype]


@pytest.mark.parametrize("power", [-0.7, 0.7])
def test_numbers_whose_squares_are_out_of_range_are_fitted(dtype, rng, power):
    X, coef, scale = rng.normal(size=(N, P)), rng.normal(size=P), np.finfo(dtype).max ** power
    assert (
        compute_distance(fit_by_descent(X * scale, X @ coef * scale, dtype).coef, coef)
        <= RTOL[dtype]
    )


def test_constant_y_or_zero_x_gives_zero_coefficients(rng):
    constant = fit_by_descent(rng.normal(size=(N, P)), np.full(N, 2.0), np.float32)
    assert not constant.coef.any()
    assert (constant.intercept, constant.rss) == (2, 0)
    assert not fit_by_descent(np.zeros((N, P)), rng.normal(size=N), np.float32).coef.any()


def test_invalid_input_is_named(rng):
    X, y = rng.normal(size=(N, P)), rng.normal(size=N)
    with pytest.raises(ValueError, match="ridge is -1"):
        fit_by_descent(X, y, np.float32, ridge=-1)
    with pytest.raises(ValueError, match=r"weights\[0\] is -1"):
        fit_by_descent(X, y, np.float32, np.arange(N) - 1)
    X[3, 2] = np.inf
    with pytest.raises(ValueError, match=r"X\[3, 2\] is inf"):
        fit_by_descent(X, y, np.float32)


def test_scaling_a_column_rescales_only_its_coefficient():
    X, y = np.zeros((N, P)), np.zeros(N)
    X[:5, 0], y[:5] = 1000 * LINE_X, LINE_Y
    fit = fit_by_descent(X, y, np.float32, np.arange(N) < 5)
    np.testing.assert_allclose([fit.coef[0], fit.intercept], [0.0008, 1.4], rtol=1e-4)


def test_a_wide_complex_fit_of_many_targets_has_the_least_norm(rng):
    X, y = (rng.normal(size=(6, m, 2)) @ [1, 1j] for m in (20, 3))
    X *= rng.uniform(0.2, 5, 20)
    fit = jaxols.fit(X.astype(np.complex64), y.astype(np.complex64), solver=GradientDescent())
    coef = np.linalg.pinv(X - X.mean(0), 1e-10) @ y
    assert compute_distance(fit.coef, coef) <= 1e-4
    assert compute_distance(fit.intercept, y.mean(0) - X.mean(0) @ coef) <= 1e-4


def test_a_step_size_above_the_stability_limit_diverges_and_the_warning_names_the_limit(caplog):
    design = np.column_stack([LINE_X, np.ones(5)])
    max_stable_step = 2 / np.linalg.eigvalsh(2 * design.T @ design).max()

    def fit_with_step_size(size):
        return jaxols.fit(LINE_X, LINE_Y, solver=GradientDescent(step_size=float(size)))

    fit = fit_with_step_size(0.98 * max_stable_step)
    np.testing.assert_allclose([fit.coef[0], fit.intercept, fit.r2], [0.8, 1.4, 0.64], rtol=1e-4)
    for factor in (1.0001, 2, 1e30):
        with (
            pytest.warns(jaxols.FitWarning, match="diverged") as caught,
            assert_no_compilation(caplog),
        ):
            fit = fit_with_step_size(factor * max_stable_step)
        reported_step = re.search(r"largest stable step is (\S+)\.", str(caught[0].message))[1]
        assert float(reported_step) == pytest.approx(max_stable_step, rel=1e-3)
        assert fit.status == Status.NOT_CONVERGED


def test_without_momentum_each_of_a_batch_of_step_sizes_gives_the_textbook_iterates():
    def fit_with_step_size(size):
        solver = GradientDescent(max_steps=7, step_size=size, momentum=False)
        return jaxols.fit(LINE_X, LINE_Y, solver=solver)

    sizes = np.float32([0.01, 0.02])
    fits = jax.vmap(fit_with_step_size)(sizes)
    design, thetas = np.column_stack([LINE_X, np.ones(5)]), np.zeros((2, 2))
    for _ in range(7):
        thetas -= sizes[:, None] * 2 * (thetas @ design.T - LINE_Y) @ design
    np.testing.assert_array_equal(fits.steps, [7, 7])
    np.testing.assert_allclose(np.column_stack([fits.coef, fits.intercept]), thetas, rtol=1e-6)


def test_under_nested_vmap_each_member_has_its_own_status_and_steps(rng):
    X = np.float32([exact.draw_conditioned_matrix(rng, 30, 3, cond) for cond in (1, 50, 1e5, 1)])
    X[3, 0, 0] = np.nan
    y = rng.normal(size=(2, 30)).astype(np.float32)
    fit_over_X = jax.vmap(lambda X, y: jaxols.fit(X, y, solver=GradientDescent()), (0, None))
    fits = jax.jit(jax.vmap(fit_over_X, (None, 0)))(X, y)
    statuses = [Status.OK, Status.OK, Status.NOT_CONVERGED, Status.INVALID_INPUT]
    np.testing.assert_array_equal(fits.status, [statuses] * 2)
    assert (np.diff(fits.steps[:, :3]) > 0).all()
    assert jnp.isnan(fits.coef[:, 3]).all()
    for i, j in np.ndindex(2, 2):
        assert compute_distance(fits.coef[i, j], exact.solve(X[j], y[i]).coef) <= 1e-4


@pytest.mark.parametrize(
    "setting",
    [{"rtol": -1}, {"max_steps": 0}, {"step_size": -0.1}, {"step_size": "auto"}, {"momentum": 0.9}],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        GradientDescent(**setting)


def test_several_step_sizes_are_refused():
    with pytest.raises(ValueError, match=r"step_size must be .* shape \(2,\)"):
        jaxols.fit(LINE_X, LINE_Y, solver=GradientDescent(step_size=np.ones(2)))
