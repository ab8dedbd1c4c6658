"""Derivatives of the optimum, against finite differences of NumPy's pseudoinverse."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxols

pytestmark = pytest.mark.slow

STEP = 3e-4


def reference(X, y, weights, ridge):
    mean_x, mean_y = (weights @ a / weights.sum() for a in (X, y))
    X, y, sqrt_weights = X - mean_x, y - mean_y, np.sqrt(weights)[:, None]
    stacked = np.vstack([sqrt_weights * X, np.diag(np.sqrt(ridge * np.ones(X.shape[1])))])
    coef = np.linalg.pinv(stacked, 1e-10)[:, : len(X)] @ (sqrt_weights * y)
    rss = weights @ np.abs(y - X @ coef) ** 2
    return coef, mean_y - mean_x @ coef, rss, 1 - rss / (weights @ np.abs(y) ** 2)


def fit_with_jaxols(X, y, weights, ridge):
    fit = jaxols.fit(X, y, weights=weights, ridge=ridge)
    return fit.coef, fit.intercept, fit.rss, fit.r2


def score(solve, xp, left, right, y, weights, ridge):
    """Return a scalar of all results. Perturbing the factors of `X` preserves its rank."""
    results = solve(left @ right, y, weights, ridge**2)
    return sum(xp.sin(part.real + 0.7 * part.imag).sum() for part in results)


@jax.jit
def differentiate_twice(point, direction):
    gradient = jax.grad(lambda point: score(fit_with_jaxols, jnp, *point))
    return [
        sum(jax.tree.leaves(jax.tree.map(lambda a, b: (a * b).real.sum(), part, direction)))
        for part in jax.jvp(gradient, (point,), (direction,))
    ]


@pytest.mark.parametrize(
    ("n", "p", "k", "ridge_shape", "kind"),
    [(8, 4, 1, (4,), 0), (4, 7, 2, (), 0), (4, 7, 1, (7,), 1j), (8, 4, 2, (), 1j)],
    ids=["tall", "wide", "wide complex", "tall complex"],
)
def test_derivatives_are_right_to_second_order_at_any_rank(x64, rng, n, p, k, ridge_shape, kind):
    def generate_point(rank, penalised):
        shapes = (n, 4), (4, p), (n, k)
        left, right, y = (rng.normal(size=s) + kind * rng.normal(size=s) for s in shapes)
        left, right = np.linalg.qr(left)[0] * 2, np.linalg.qr(right.T)[0].T
        ridge = rng.uniform(0.5, 1, ridge_shape) * penalised
        return left * (np.arange(4) < rank), right, y, rng.uniform(0.5, 2, n), ridge

    partial_masks = [np.arange(p) % 3 > 0, np.arange(p) < 2] if ridge_shape else []
    for rank, penalised in itertools.product([4, 2], [0, 1, *partial_masks]):
        point, direction = generate_point(rank, penalised), generate_point(rank, penalised)
        perturbed_points = (
            jax.tree.map(lambda a, b, i=i: a + i * STEP * b, point, direction) for i in range(-2, 3)
        )
        objectives = np.array([score(reference, np, *shifted) for shifted in perturbed_points])
        expected = (
            objectives @ [1, -8, 0, 8, -1] / STEP,
            objectives @ [-1, 16, -30, 16, -1] / STEP**2,
        )
        np.testing.assert_allclose(
            differentiate_twice(point, direction), np.divide(expected, 12), 1e-5, err_msg=str(rank)
        )


@pytest.mark.parametrize("shape", [(8, 3), (3, 6)], ids=["tall", "wide"])
def test_the_gradient_in_a_ridge_of_zero_is_the_one_sided_slope(rng, shape):
    X, y = rng.normal(size=shape), rng.normal(size=(shape[0], 1))
    actual = jax.grad(lambda r: jaxols.fit(X.astype("f4"), y.astype("f4"), ridge=r).coef.sum())(0.0)
    at_zero, perturbed = (reference(X, y, np.ones(len(X)), r)[0].sum() for r in (0, 1e-6))
    np.testing.assert_allclose(actual, (perturbed - at_zero) / 1e-6, rtol=1e-3)


def test_an_unpenalised_column_of_a_wide_fit_has_a_slope_in_its_ridge(rng):
    X, y, ridge = rng.normal(size=(5, 8)), rng.normal(size=(5, 1)), (np.arange(8) > 1) * 1.0
    rows, targets = X.astype("f4"), y.astype("f4")
    actual = jax.grad(lambda r: jaxols.fit(rows, targets, ridge=r).coef.sum())(ridge.astype("f4"))
    unperturbed, *perturbed = (
        reference(X, y, np.ones(5), r)[0].sum() for r in [ridge, *ridge + 1e-7 * np.eye(8)]
    )
    np.testing.assert_allclose(actual, (np.array(perturbed) - unperturbed) / 1e-7, rtol=1e-3)


def test_transforms_commute_in_a_batch_with_a_singular_member(rng):
    X, y = rng.normal(size=(3, 6, 2)).astype("f4"), rng.normal(size=(3, 6)).astype("f4")
    X[1, :, 1] = X[1, :, 0]

    def sum_coef(X, y):
        return jaxols.fit(X, y).coef.sum()

    expected = np.linalg.pinv(X - X.mean(1, keepdims=True), 1e-5).sum(1)
    vmap_of_grad = jax.jit(jax.vmap(jax.grad(sum_coef, 1)))(X, y)
    grad_of_vmap = jax.grad(lambda y: jax.jit(jax.vmap(sum_coef))(X, y).sum())(y)
    forward_jacobian = jax.jacfwd(lambda y: jax.vmap(sum_coef)(X, y).sum())(y)
    for actual in (vmap_of_grad, grad_of_vmap, forward_jacobian):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_the_hessian_of_rss_is_twice_the_residual_projector(rng):
    X, y = rng.normal(size=(6, 2)).astype("f4"), rng.normal(size=6).astype("f4")
    actual = jax.jit(jax.hessian(lambda y: jaxols.fit(X, y, intercept=False).rss))(y)
    np.testing.assert_allclose(actual, 2 * (np.eye(6) - X @ np.linalg.pinv(X)), atol=1e-5)


def test_float32_gradients_keep_their_digits_with_offsets_and_mixed_units(rng):
    X = ((rng.normal(size=(3000, 3)) @ np.triu(np.ones((3, 3))) + 300) * [1e-8, 1, 1e8]).astype(
        "f4"
    )
    y = (rng.normal(size=3000) + 50).astype("f4")
    actual = jax.grad(lambda y: jaxols.fit(X, y).coef[1])(y)
    centred = (X - X.mean(0, dtype=float)) / [1e-8, 1, 1e8]
    expected = np.linalg.pinv(centred)[1]
    assert np.linalg.norm(actual - expected) < 1e-5 * np.linalg.norm(expected)


def test_an_invalid_first_target_does_not_affect_the_other_gradients(rng):
    X, y = (rng.normal(size=(9, 2)) + 40).astype("f4"), rng.normal(size=(3, 9)).astype("f4")
    y[0, 0] = np.nan
    actual = jax.vmap(jax.grad(lambda y: jaxols.fit(X, y).coef.sum()))(y)
    expected = np.linalg.pinv(X - X.mean(0, dtype=float)).sum(0)
    np.testing.assert_allclose(actual[1:], [expected] * 2, atol=1e-5)
