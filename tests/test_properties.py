"""Defining properties of a least-squares fit, for the closed form and gradient descent."""

import functools

import jax
import numpy as np
import pytest

import jaxols

pytestmark = pytest.mark.slow

SOLVERS = [jaxols.NormalEquations(), jaxols.GradientDescent()]
BATCH_SIZE, ROWS, COLUMNS = 20, 100, 5


@pytest.fixture(params=SOLVERS, ids=lambda solver: type(solver).__name__)
def solver(request):
    return request.param


@pytest.fixture
def data(rng, dtype):
    X = rng.normal(size=(BATCH_SIZE, ROWS, COLUMNS)) * [1, 10, 0.1, 3, 1] + [0, 5, 0, -2, 1]
    y = X @ rng.normal(size=COLUMNS) + 3 + rng.normal(size=(BATCH_SIZE, ROWS))
    return X.astype(dtype), y.astype(dtype)


@pytest.fixture
def tolerance(dtype):
    return 1e-4 if dtype == np.float32 else 1e-8


@functools.partial(jax.jit, static_argnums=0)
def fit_batch(solver, X, y):
    return jax.vmap(functools.partial(jaxols.fit, solver=solver))(X, y)


def compute_distance(actual, expected):
    return np.max(np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1))


def test_the_solvers_agree(data, tolerance):
    direct, iterative = (fit_batch(solver, *data).check() for solver in SOLVERS)
    assert (
        compute_distance(iterative.coef * data[0].std(1), direct.coef * data[0].std(1)) < tolerance
    )
    np.testing.assert_allclose(iterative.rss, direct.rss, rtol=tolerance)


def test_the_residual_is_orthogonal_to_every_column(solver, data, tolerance):
    X, y = data
    fits = fit_batch(solver, X, y)
    residuals = np.asarray(fits.residuals(X, y), float)
    columns = np.concatenate([X, np.ones((BATCH_SIZE, ROWS, 1))], -1)
    norms = np.linalg.norm(columns, axis=1) * np.linalg.norm(y, axis=1, keepdims=True)
    assert np.abs(np.einsum("bnp,bn->bp", columns, residuals) / norms).max() < tolerance
    assert np.abs(fits.orthogonality(X, y)).max() < tolerance


def test_projecting_twice_changes_nothing(solver, data, tolerance):
    X, y = data
    projected = fit_batch(solver, X, y).predict(X)
    assert (
        compute_distance(fit_batch(solver, X, np.asarray(projected)).predict(X), projected)
        < tolerance
    )


def test_a_target_in_the_column_space_leaves_no_residual(solver, data, tolerance):
    X = data[0]
    y = X @ np.arange(COLUMNS, dtype=X.dtype) - 2
    fits = fit_batch(solver, X, y)
    assert compute_distance(fits.predict(X), y) < tolerance
    assert np.max(fits.rss / (y**2).sum(1)) < tolerance**2


def test_no_nearby_coefficients_have_a_lower_loss(solver, data, rng):
    X, y = data
    fits = fit_batch(solver, X, y)
    columns = np.concatenate([X, np.ones((BATCH_SIZE, ROWS, 1))], -1)
    fitted = np.column_stack([fits.coef, fits.intercept])
    perturbed = fitted + 1e-2 * rng.normal(size=(200, *fitted.shape))

    def compute_loss(parameters):
        return ((np.einsum("bnp,...bp->...bn", columns, parameters) - y) ** 2).sum(-1)

    assert (compute_loss(perturbed) > compute_loss(fitted)).all()
    np.testing.assert_allclose(fits.rss, compute_loss(fitted), rtol=1e-4)


def test_five_coefficients_are_recovered_within_their_sampling_error(solver, rng):
    X, true_coef = rng.normal(size=(BATCH_SIZE, ROWS, COLUMNS)), np.linspace(0.1, 0.5, COLUMNS)
    y = X @ true_coef + 0.1 * rng.normal(size=(BATCH_SIZE, ROWS))
    errors = np.asarray(fit_batch(solver, X.astype("f4"), y.astype("f4")).coef) - true_coef
    assert np.abs(errors).max() < 4 * 0.1 / ROWS**0.5


def test_a_slope_is_recovered_and_its_bias_is_a_column_of_ones(solver, rng):
    x = rng.normal(size=ROWS)
    y = 0.2 * x + 0.1 * rng.normal(size=ROWS)
    line_fit = jaxols.fit(x, y + 1, solver=solver)
    assert abs(line_fit.coef[0] - 0.2) < 3 * 0.1 / ROWS**0.5
    explicit = jaxols.fit(np.column_stack([x, x**0]), y + 1, intercept=False, solver=solver)
    np.testing.assert_allclose(explicit.coef, [line_fit.coef[0], line_fit.intercept], rtol=1e-4)


@pytest.mark.parametrize(("y", "coef", "rss"), [((1, 3, 1), 5 / 6, 8 / 3), ((2, 2, 2), 1, 0)])
def test_projection_onto_a_plane(solver, y, coef, rss):
    fit = jaxols.fit([[2, 0], [1, 1], [0, 2]], y, intercept=False, solver=solver)
    np.testing.assert_allclose(fit.coef, [coef, coef], rtol=1e-5)
    np.testing.assert_allclose(fit.rss, rss, rtol=1e-5, atol=1e-9)
    assert fit.intercept == 0


def test_orthogonality_is_nonzero_for_a_suboptimal_fit():
    fit = jaxols.fit([[2, 0], [1, 1], [0, 2]], [2, 2, 2], intercept=False)
    cosines = fit.orthogonality([[2, 0], [1, 1], [0, 2], [np.nan, 0]], [3, 2, 2, 0], [1, 1, 1, 0])
    np.testing.assert_allclose(cosines, [2 / np.sqrt(5 * 17), 0], atol=1e-6)
