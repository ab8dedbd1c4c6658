"""Non-negative and lasso fits. Where a peer has a tolerance, it is set for an error near 1e-6."""

import functools

import jax
import numpy as np

import jaxols

from .. import fits
from ..harness import JAXOLS, Case, prepare_jitted, prepare_plain

SCIPY, JAXNNLS = "SciPy's nnls, in a loop", "jaxnnls, vmapped"
SKLEARN = "scikit-learn"
LASSO, COUNT = 20.0, 50


def _solve_scipy_nnls(X, y):
    solve, X = fits.import_lazily("scipy.optimize").nnls, np.float64(X)
    return np.column_stack([solve(X, target)[0] for target in np.float64(y.T)])


def _prepare_jaxnnls(X, y):
    """In float64, at its own tolerance, which cannot be set."""
    jax.config.update("jax_enable_x64", True)
    solve = jax.vmap(fits.import_lazily("jaxnnls").solve_nnls_primal, (None, 0), 1)
    return prepare_jitted(lambda X, y: solve(X.T @ X, y.T @ X))(X=np.float64(X), y=np.float64(y))


def _make_spectra(n, p, k, dtype):
    """Each of `k` targets is a mixture of about half of `p` overlapping peaks."""
    rng = np.random.default_rng(0)
    X = np.exp(-(((np.linspace(0, 1, n)[:, None] - np.linspace(0, 1, p)) / 0.1) ** 2))
    fractions = rng.exponential(size=(p, k)) * (rng.random((p, k)) < 0.5)
    X, y = X.astype(dtype), (X @ fractions + 0.05 * rng.normal(size=(n, k))).astype(dtype)
    return {"X": X, "y": y, "expected": _solve_scipy_nnls(X, y)}


def _make_spectra_case(n, p, k, dtype):
    return Case(
        f"{k:,} non-negative targets on {n} x {p}, overlapping peaks",
        dtype,
        functools.partial(_make_spectra, n, p, k, dtype),
        {
            JAXOLS: prepare_jitted(
                lambda X, y: jaxols.fit(X, y, intercept=False, bounds=(0, None))
            ),
            SCIPY: prepare_plain(_solve_scipy_nnls),
            JAXNNLS: _prepare_jaxnnls,
        },
    )


def _make_autoregressive_model(shape):
    """In float64. Each column has a correlation of 0.9 with the one before it."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape)
    for j in range(1, shape[1]):
        X[:, j] = 0.9 * X[:, j - 1] + 0.19**0.5 * X[:, j]
    return X, X[:, ::9] @ rng.standard_normal(len(X[0, ::9])) + rng.standard_normal(len(X))


def _make_sparse_model(shape):
    rng = np.random.default_rng(0)
    X = fits.make_columns(rng, shape)
    X /= X.std()
    coef = (
        rng.normal(size=(*shape[:-2], shape[-1], 1))
        * (np.arange(shape[-1]) < min(shape[-1] // 4, 20))[:, None]
    )
    return np.float32(X), np.float32((X @ coef)[..., 0] + rng.normal(size=shape[:-1]))


def _fit_sklearn_loop(X, y, tol=1e-8):
    model = fits.import_lazily("sklearn.linear_model").Lasso(
        LASSO / 2 / X.shape[1], tol=tol, max_iter=10**6
    )
    return np.array(
        [model.fit(*rows).coef_ for rows in zip(np.float64(X), np.float64(y), strict=True)]
    )


def _make_batch():
    X, y = _make_sparse_model((10_000, 100, 20))
    return {"X": X, "y": y, "expected": _fit_sklearn_loop(X, y, 1e-14)}


def _centre_data(X, y):
    """In float64, with scikit-learn's alphas."""
    X, y = X - X.mean(0, float), y - y.mean(dtype=float)
    return X, y, np.abs(y @ X).max() / len(X) * np.geomspace(1, 1e-3, COUNT)


def _fit_sklearn_path(X, y, tol):
    X, y, alphas = _centre_data(X, y)
    path = fits.import_lazily("sklearn.linear_model").lasso_path
    return path(X, y, alphas=alphas, tol=tol, max_iter=10**6)[1].T


def _make_path_data(make_model, shape):
    """The reference is scikit-learn's homotopy, which is exact."""
    X, y = make_model(shape)
    A, b, alphas = _centre_data(X, y)
    lars = fits.import_lazily("sklearn.linear_model").lars_path
    knots, _, coef = lars(A, b, method="lasso", alpha_min=alphas[-1] / 2, max_iter=10**5)
    expected = np.array([np.interp(alphas, knots[::-1], line[::-1]) for line in coef]).T
    return {"X": X, "y": y, "expected": expected}


def _make_path_case(shape, kind, dtype, make_model):
    return Case(
        f"Path of {COUNT} lassos, {fits.format_shape(shape)}, {kind}",
        dtype,
        functools.partial(_make_path_data, make_model, shape),
        {
            JAXOLS: prepare_jitted(lambda X, y: jaxols.lasso_path(X, y, COUNT).coef),
            SKLEARN: prepare_plain(functools.partial(_fit_sklearn_path, tol=1e-8)),
        },
    )


CASES = [
    _make_spectra_case(200, 12, 20_000, "float32"),
    _make_spectra_case(170, 11, 15_000, "float64"),
    Case(
        f"Lasso, {fits.format_title((10_000, 100, 20))}",
        "float32",
        _make_batch,
        {
            JAXOLS: prepare_jitted(jax.vmap(functools.partial(jaxols.fit, lasso=LASSO))),
            f"{SKLEARN}, in a loop": prepare_plain(_fit_sklearn_loop),
        },
        sliced=(f"{SKLEARN}, in a loop",),
    ),
    _make_path_case((20_000, 200), "correlated", "float32", _make_sparse_model),
    _make_path_case((15_000, 230), "autoregressive", "float64", _make_autoregressive_model),
    _make_path_case((200, 1000), "correlated", "float32", _make_sparse_model),
]
