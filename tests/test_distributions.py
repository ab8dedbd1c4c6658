import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.stats

from jaxols._inference.distributions import compute_critical_t, compute_log_tail

tail = jax.jit(compute_log_tail)


def compute_reference(root, numerator, denominator):
    """Return the log tail to 60 digits, from the hypergeometric series of the smaller tail."""
    with mpmath.workdps(60):
        a, b = mpmath.mpf(int(denominator)) / 2, mpmath.mpf(int(numerator)) / 2
        odds = b / a * mpmath.mpf(float(root)) ** 2
        x, y = 1 / (1 + odds), odds / (1 + odds)
        prefactor = x**a * y**b / mpmath.beta(a, b)
        if x < 0.9:
            return float(mpmath.log(prefactor / a * sum_series(a, b, x)))
    with mpmath.workdps(60 + int(min(float(a * odds), 2000))):
        x, y = 1 / (1 + odds), odds / (1 + odds)
        return float(mpmath.log(1 - x**a * y**b / mpmath.beta(a, b) / b * sum_series(b, a, y)))


def sum_series(a, b, x):
    total, term, j = 0, mpmath.mpf(1), 0
    while term > mpmath.eps * total:
        total, term, j = total + term, term * x * (a + b + j) / (a + 1 + j), j + 1
    return total


def assert_tail_accurate(roots, numerators, denominators, rtol):
    grid = list(itertools.product(roots, numerators, denominators))
    actual = tail(*map(np.array, zip(*grid, strict=True)))
    np.testing.assert_allclose(actual, [compute_reference(*point) for point in grid], rtol=rtol)


def test_t_tail_is_accurate_down_to_1e_minus_300_and_for_a_billion_degrees_of_freedom(x64):
    roots = [1e-8, 0.3, 1.0, 1.7, 2.4, 2.5, 3.0, 8.0, 37.0]
    assert_tail_accurate(roots, [1], [1, 2, 3, 10, 23, 25, 194, 10**4, 5 * 10**6, 10**9], 1e-12)


def test_f_tail_is_accurate_for_few_and_many_restrictions(x64):
    assert_tail_accurate(
        [0.9, 0.99, 1.01, 1.05, 1.5], [2, 7, 100, 1001], [1, 12, 999, 10**7], 1e-10
    )


def test_log_tail_is_finite_where_the_tail_underflows(dtype):
    roots = np.array([40, 1e4, 1e30], dtype)
    actual = tail(roots, 1, 500)
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, [compute_reference(r, 1, 500) for r in roots], rtol=2e-7)


def test_tail_is_one_at_zero_and_zero_at_infinity_and_nan_without_a_distribution():
    actual = tail(np.float32([0, np.inf, np.nan, 1]), 1, np.int32([5, 5, 5, 0]))
    np.testing.assert_array_equal(actual, [0, -np.inf, np.nan, np.nan])


def test_derivatives_of_the_tail_are_those_of_the_density(x64):
    t, dof = -2.3, 7
    compute_pvalue = lambda t: jnp.exp(compute_log_tail(t, 1, dof))  # noqa: E731
    slope, curvature = jax.jit(jax.value_and_grad(jax.grad(compute_pvalue)))(t)
    density = 2 * scipy.stats.t.pdf(t, dof)
    assert slope == pytest.approx(density, rel=1e-12)
    assert curvature == pytest.approx(-density * (dof + 1) * t / (dof + t * t), rel=1e-12)


def test_critical_values_and_their_derivatives_invert_the_tail(x64):
    alpha, dof = (a.ravel() for a in np.meshgrid([1e-12, 1e-3, 0.05, 0.99], [1, 2, 9, 10**7]))
    t, slope = jax.jit(jax.vmap(jax.value_and_grad(compute_critical_t)))(
        alpha, dof.astype(np.int32)
    )
    np.testing.assert_allclose(
        [*map(compute_reference, t, [1] * 16, dof, strict=True)], np.log(alpha), rtol=1e-11
    )
    np.testing.assert_allclose(slope, -0.5 / scipy.stats.t.pdf(t, dof), rtol=1e-7)
