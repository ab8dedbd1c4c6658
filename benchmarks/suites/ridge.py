"""Ridge as ML research uses it: a probe on activations, and heads that are trained through."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxols

from .. import fits
from ..activations import activations
from ..harness import JAXOLS, Case, prepare_jitted, prepare_plain

RIDGE, PROBE, HEADS, CLASSES = 1.0, (16_384, 768), 48, 5
SKLEARN, CHOLESKY = "scikit-learn's Ridge", "unguarded Cholesky, JAX"


def _fit_sklearn(X, y):
    return fits.import_lazily("sklearn.linear_model").Ridge(RIDGE).fit(X, y).coef_.T


def _make_probe_case(rtol):
    solver = jaxols.NormalEquations(rtol)
    return Case(
        f"Probe, {fits.format_title(PROBE, activations)}, 50 targets"
        + f", rtol={rtol}" * bool(rtol),
        "float32",
        functools.partial(fits.make_data, PROBE, "float32", activations, (50,), ridge=RIDGE),
        {
            JAXOLS: prepare_jitted(lambda X, y: jaxols.fit(X, y, ridge=RIDGE, solver=solver)),
            SKLEARN: prepare_plain(_fit_sklearn),
        },
    )


def _solve_by_cholesky(X, y):
    X, y, (n, p) = X - X.mean(0), y - y.mean(0), X.shape
    solve = functools.partial(jax.scipy.linalg.solve, assume_a="pos")
    if n <= p:
        return X.T @ solve(X @ X.T + RIDGE * jnp.eye(n), y)
    return solve(X.T @ X + RIDGE * jnp.eye(p), X.T @ y)


def _prepare_gradient(head):
    """Of the coefficients' sum of squares, in `X`, and then that sum."""

    def loss(X, y):
        return (fits.use_highest_precision(head, batched=True)(X, y) ** 2).sum()

    return prepare_jitted(lambda X, y: jax.value_and_grad(loss)(X, y)[::-1])


def _make_head_data(shape):
    arrays = fits.make_data(shape, "float32", activations, (CLASSES,), ridge=RIDGE)
    X, y = (arrays[name] - arrays[name].mean(1, float, keepdims=True) for name in "Xy")
    coef = arrays["expected"]
    adjoint = np.linalg.solve(X.mT @ X + RIDGE * np.eye(shape[-1]), 2 * coef)
    return arrays | {"expected": (y - X @ coef) @ adjoint.mT - X @ adjoint @ coef.mT}


def _make_heads_case(n, p):
    return Case(
        f"Value and gradient, {HEADS} heads of {fits.format_title((n, p), activations)}",
        "float32",
        functools.partial(_make_head_data, (HEADS, n, p)),
        {
            JAXOLS: _prepare_gradient(lambda X, y: jaxols.fit(X, y, ridge=RIDGE).coef),
            CHOLESKY: _prepare_gradient(_solve_by_cholesky),
        },
    )


CASES = [
    _make_probe_case(None),
    _make_probe_case(1e-2),
    _make_heads_case(150, 40),
    _make_heads_case(30, 160),
]
