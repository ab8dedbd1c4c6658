"""The iterative solvers' derivatives, against autodiff through a plain closed form."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxols
from jaxols import ConjugateGradient, GradientDescent

pytestmark = pytest.mark.slow


def solve_closed_form(X, y, weights, ridge):
    """Return the coefficients and the intercept, of least norm if `ridge` is None."""
    mean_x, mean_y = weights @ X / weights.sum(), weights @ y / weights.sum()
    rows, target = (X - mean_x[None]) * jnp.sqrt(weights)[:, None], (y - mean_y) * jnp.sqrt(weights)
    if ridge is None:
        coef = jnp.linalg.pinv(rows[1:]) @ target[1:]
    else:
        coef = jnp.linalg.solve(rows.T @ rows + ridge * jnp.eye(X.shape[1]), rows.T @ target)
    return jnp.append(coef, mean_y - mean_x @ coef)


def make_solve(solver):
    def solve(X, y, weights, ridge):
        fit = jaxols.fit(X, y, weights=weights, ridge=ridge, solver=solver)
        return jnp.append(fit.coef, fit.intercept)

    return solve


def score(solve):
    return lambda *args: jnp.sin(solve(*args)).sum()


def draw(rng, n, p, *batch):
    X = rng.normal(size=(*batch, n, p)) * np.linspace(0.5, 2, p) + 1
    return X, rng.normal(size=n), rng.uniform(0.5, 2, n)


def assert_close(actual, expected, rtol):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=rtol * np.abs(np.asarray(b)).max())


def run_in_float64(function, *args):
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        return jax.device_get(jax.jit(function)(*args))


def to_float32(args):
    return jax.tree.map(np.float32, args)


def test_the_gradient_of_a_batch_of_descents_is_that_of_the_optimum(rng):
    def make_gradient(solve):
        batched = jax.vmap(solve, (0, None, None, None))
        return jax.grad(score(batched), (0, 1, 2, 3))

    args = *draw(rng, 20, 3, 2), 0.7
    actual = jax.jit(make_gradient(make_solve(GradientDescent())))(*to_float32(args))
    assert_close(actual, run_in_float64(make_gradient(solve_closed_form), *args), 1e-3)


def test_second_derivatives_are_those_of_the_optimum(rng, x64):
    def make_hessian(solve):
        return jax.hessian(lambda args: score(solve)(*args))

    args = *draw(rng, 6, 2), 0.7
    actual = jax.jit(make_hessian(make_solve(GradientDescent(rtol=1e-11))))(args)
    assert_close(actual, run_in_float64(make_hessian(solve_closed_form), args), 1e-8)


def test_a_wide_fit_has_the_right_tangents_with_any_ridge_and_compiles_once(rng):
    X, y, weights = draw(rng, 5, 12)
    tangents = *draw(rng, 5, 12), rng.normal(size=12)

    def make_jvp(solve):
        return lambda args, tangents: jax.jvp(solve, args, tangents)[1]

    compute_tangents = jax.jit(
        chex.assert_max_traces(make_jvp(make_solve(ConjugateGradient())), n=1)
    )
    is_unpenalised = np.arange(12) < 2
    for ridge in (np.full(12, 1e-4), rng.uniform(1, 5, 12), np.where(is_unpenalised, 0, 2.0)):
        inputs = (X, y, weights, ridge), (*tangents[:3], tangents[3] * ridge)
        assert_close(
            compute_tangents(*to_float32(inputs)),
            run_in_float64(make_jvp(solve_closed_form), *inputs),
            1e-3,
        )

    zeros = np.zeros(12)
    actual = compute_tangents(*to_float32(((X, y, weights, zeros), (*tangents[:3], zeros))))
    expected = run_in_float64(
        make_jvp(solve_closed_form), (X, y, weights, None), (*tangents[:3], None)
    )
    assert_close(actual, expected, 1e-3)


def test_the_gradient_at_a_zero_singular_value_is_the_pseudoinverses():
    def sum_coefficients(X):
        return jaxols.fit(X, [3.0, 0, 3], intercept=False, solver=GradientDescent()).coef.sum()

    gradient = jax.jit(jax.grad(sum_coefficients))(jnp.array([[1.0, 0], [2, 0], [2, 0]]))
    np.testing.assert_allclose(9 * gradient.T, [[1, -4, -1], [1, 2, 2]], atol=1e-3)
